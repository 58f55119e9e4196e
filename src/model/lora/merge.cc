#include "model/lora/merge.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "model/architecture.h"
#include "model/lora/factors.h"
#include "model/lora/tied_head.h"
#include "views/arrange.h"

namespace tensorhaul::model {
namespace {

using views::LogicalTensor;

// The base's name and dtype stay.
void PutInPlaceOf(LogicalTensor& old, LogicalTensor tensor) {
  tensor.name = old.name;
  if (IsWideFloat(old.dtype) && IsWideFloat(tensor.dtype)) tensor.dtype = old.dtype;
  old = std::move(tensor);
}

void ReplaceRows(LogicalTensor& weight, const LogicalTensor& values, const Dims& rows) {
  std::map<int64_t, int64_t> positions;
  for (const int64_t row : rows) positions.emplace(row, positions.size());
  if (weight.shape.size() != 2 || rows.empty() || positions.size() != rows.size() ||
      values.shape != Dims{std::ssize(rows), weight.shape[1]} || positions.begin()->first < 0 ||
      positions.rbegin()->first >= weight.shape[0]) {
    Fail(ErrorKind::kInvalidArgument, "",
         "tensor {} of shape {} and the config's {} trainable_token_indices do not fit the base's "
         "{} of shape {}",
         Quoted(values.name), FormatDims(values.shape), rows.size(), Quoted(weight.name),
         FormatDims(weight.shape));
  }
  std::vector<LogicalTensor> pieces;
  int64_t next = 0;
  for (const auto& [row, position] : positions) {
    if (next < row) pieces.push_back(views::Narrowed(weight, 0, next, row));
    pieces.push_back(views::Narrowed(values, 0, position, position + 1));
    next = row + 1;
  }
  if (next < weight.shape[0]) pieces.push_back(views::Narrowed(weight, 0, next, weight.shape[0]));
  PutInPlaceOf(weight, views::Concatenated(weight.name, std::move(pieces), 0));
}

class Merge {
 public:
  Merge(std::vector<LogicalTensor> tensors, const AdapterTensors& adapter, const LoraConfig& lora,
        Json& config)
      : base_(std::move(tensors)),
        adapter_(adapter),
        lora_(lora),
        config_(config),
        tie_(TiedHead::Find(base_, adapter, lora, config)) {}

  // The trained copies come last, since PEFT may save the originals under the same names.
  void Replace(std::vector<std::string>& warnings) {
    std::vector<std::string> left_over;
    std::vector<std::string> added;
    for (const bool takes_copies : {false, true}) {
      for (const auto& [tensor, kind] : adapter_.replacements) {
        const bool is_copy =
            kind == Replacement::Kind::kCopy ||
            (kind == Replacement::Kind::kUnmarked && lora_.SavesModuleOf(tensor.name));
        if (is_copy != takes_copies) continue;
        if (LogicalTensor* const old = base_.Find(tensor.name)) {
          ReplaceOne(*old, tensor, is_copy, warnings);
        } else if (lora_.SavesModuleOf(tensor.name) && !FirstNumber(tensor.name)) {
          // Only a head can be new. A layer's tensor must be in the base under another name.
          if (!is_copy) continue;
          NoteOwnValues(&base_.Add(tensor));
          added.push_back(tensor.name);
        } else {
          left_over.push_back(tensor.name);
        }
      }
    }
    if (!left_over.empty()) {
      Fail(ErrorKind::kNoSuchTensor, "",
           "these of its tensors are left over, since the base has none of their names: {}",
           QuotedList(left_over));
    }
    if (!added.empty()) {
      warnings.push_back(fmt::format(
          "it adds {}, so the config may need other architectures and labels", QuotedList(added)));
    }
  }

  void ReplaceTokens() {
    for (const auto& [key, parts] : adapter_.modules) {
      if (!parts.tokens) continue;
      LogicalTensor* const weight = base_.Find(parts.module + ".weight");
      if (weight == nullptr)
        Fail(ErrorKind::kNoSuchTensor, "", "the base has no weight for {}",
             Quoted(parts.tokens->name));
      const Dims rows = lora_.TokensOf(parts.inner);
      LogicalTensor* const partner = tie_.PartnerOf(weight);
      // A state dict repeats the embedding's rows for the head that is tied to it.
      if (rows.empty() && weight == tie_.head) continue;
      ReplaceRows(*weight, *parts.tokens, rows);
      if (partner != nullptr && !apart_.contains(partner) && weight == tie_.embedding) {
        ReplaceRows(*partner, *parts.tokens, rows);
      } else if (partner != nullptr) {
        NoteOwnValues(weight);
      }
    }
  }

  std::vector<LogicalTensor> Finish() && {
    for (const LogicalTensor* weight : AddFactors(adapter_, lora_, config_, base_)) {
      NoteOwnValues(weight);
    }
    // Whoever writes the config then unties it, unless the values turn out to be equal.
    if (!apart_.empty() && config_.is_object())
      config_.Set("tie_word_embeddings", Json::Bool(true));
    std::vector<LogicalTensor> tensors;
    for (LogicalTensor& tensor : base_.all()) {
      if (&tensor != tie_.head || !tie_.head_is_added || !apart_.empty())
        tensors.push_back(std::move(tensor));
    }
    return tensors;
  }

 private:
  // What PEFT has not copied stays tied, so the partner follows unless it has a tensor of its own.
  void ReplaceOne(LogicalTensor& old, const LogicalTensor& tensor, bool is_copy,
                  std::vector<std::string>& warnings) {
    if (old.shape != tensor.shape) Resize(old, tensor, lora_.SavesModuleOf(tensor.name), warnings);
    PutInPlaceOf(old, tensor);
    replaced_.insert(&old);
    if (is_copy) NoteOwnValues(&old);
    LogicalTensor* const partner = is_copy ? nullptr : tie_.PartnerOf(&old);
    if (partner != nullptr && !replaced_.contains(partner)) PutInPlaceOf(*partner, tensor);
  }

  void NoteOwnValues(const LogicalTensor* tensor) {
    if (tie_.PartnerOf(tensor) != nullptr) apart_.insert(tensor);
    if (!tie_.has_other_ties || !HasRowPerToken(*tensor)) return;
    Fail(ErrorKind::kUnsupported, "",
         "it changes {} but not the weights that are tied to it, and this model cannot be untied",
         Quoted(tensor->name));
  }

  void Resize(const LogicalTensor& old, const LogicalTensor& tensor, bool is_copy,
              std::vector<std::string>& warnings) {
    const bool is_of_tokens = HasRowPerToken(old) || IsOutputHead(old.name);
    if (!(is_copy || is_of_tokens) || old.shape.empty() ||
        old.shape.size() != tensor.shape.size() ||
        !std::equal(old.shape.begin() + 1, old.shape.end(), tensor.shape.begin() + 1)) {
      Fail(ErrorKind::kInvalidArgument, "", "its {} has shape {}, but the base's has {}",
           Quoted(tensor.name), FormatDims(tensor.shape), FormatDims(old.shape));
    }
    if (is_of_tokens && std::exchange(has_new_vocabulary_, true)) return;
    warnings.push_back(
        fmt::format("its {} has {} where the base's has {}, so the base's {}", Quoted(tensor.name),
                    Counted(tensor.shape[0], "row"), WithCommas(old.shape[0]),
                    is_of_tokens ? "tokenizer may lack tokens; use the one that it was trained with"
                                 : "config may not fit"));
    Json* const text = config_.Find("text_config");
    for (Json* config : {&config_, text}) {
      if (is_of_tokens && config != nullptr && (*config)["vocab_size"].AsInt())
        config->Set("vocab_size", Json::Int(tensor.shape[0]));
    }
  }

  BaseWeights base_;
  const AdapterTensors& adapter_;
  const LoraConfig& lora_;
  Json& config_;
  TiedHead tie_;
  std::unordered_set<const LogicalTensor*> replaced_;
  // Those of the tie that have values of their own.
  std::unordered_set<const LogicalTensor*> apart_;
  bool has_new_vocabulary_ = false;
};

}  // namespace

std::vector<LogicalTensor> MergeLora(std::vector<LogicalTensor> tensors,
                                     const AdapterTensors& adapter, const LoraConfig& lora,
                                     Json& config, std::vector<std::string>& warnings) {
  Merge merge(std::move(tensors), adapter, lora, config);
  merge.Replace(warnings);
  merge.ReplaceTokens();
  return std::move(merge).Finish();
}

}  // namespace tensorhaul::model
