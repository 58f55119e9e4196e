#include "quant/recognise.h"

#include <algorithm>
#include <unordered_map>

#include "base/dtypes.h"
#include "base/fail.h"
#include "quant/companions.h"
#include "quant/keys.h"
#include "quant/leftovers.h"
#include "quant/scheme.h"
#include "quant/schemes/torchao.h"

namespace tensorhaul::quant {
namespace {

constexpr auto kRecognisers =
    std::to_array<Recogniser>({RecogniseBitsAndBytes, RecogniseComfy, RecogniseCompressedTensors,
                               RecogniseFbgemm, RecogniseGptqOrAwq, RecogniseModelOpt, RecogniseMlx,
                               RecogniseQuark, RecogniseMxfp4, RecogniseFp8, RecogniseBareScale});

constexpr size_t kMostKeysNamed = 64;

struct Method {
  std::string_view name;          // As Config::family has it.
  std::string_view scale_suffix;  // After the name of a weight that has lost its scale.
  void (*check)(const Config&) = nullptr;
};
constexpr auto kMethods = std::to_array<Method>({
    {"", "_scale_inv"},
    {"awq", "_scale", CheckAwq},
    {"bitsandbytes", ".absmax"},
    {"compressed-tensors", "_scale", CheckCompressedTensors},
    {"fbgemm_fp8", "_scale"},
    {"fp8", "_scale_inv", CheckFp8},
    {"gptq", "_scale", CheckGptq},
    {"mlx", "_scale"},
    {"modelopt", "_scale", CheckModelOpt},
    {"mxfp4", "_scale_inv"},
    {"mxfp8", "_scale_inv", CheckFp8},
    {"quark", "_scale", CheckQuark},
    {"torchao", "_scale"},
});

// Sorts a catalog's tensors into weights, refusals and the rest.
class Sorter {
 public:
  Sorter(const RecogniserInput& input, const Method& method, Recognition& result)
      : input_(input),
        tensors_(input.catalog().tensors),
        method_(method),
        result_(result),
        taken_(tensors_.size()) {}

  void Run() {
    for (const Subclass& subclass : FindSubclasses(input_)) AddSubclass(subclass);
    for (const StoredPtr& tensor : tensors_) {
      if (!any_subclass_ || !IsTaken(*tensor)) AddWeight(tensor);
    }
    const bool quantized =
        !result_.weights.empty() || !failures_.empty() || !result_.config.method.empty();
    for (const StoredPtr& tensor : tensors_) {
      if (IsTaken(*tensor)) continue;
      rest_.push_back(&tensor);
      if (CanBeCodes(*tensor)) unexplained_.push_back(&tensor);
      Attempt(tensor, [&] { CheckPlain(*tensor, input_, method_.scale_suffix, quantized); });
    }
    LookForOtherScales();
    Refuse();
    WarnOfLookalikes();
    if (quantized) PlaceActivationScales();
  }

 private:
  struct Failure {
    StoredPtr tensor;
    Error error;
  };

  static bool CanBeCodes(const StoredTensor& tensor) {
    return !tensor.shape.empty() && (CanHoldCodes(tensor.dtype) || tensor.dtype == DType::kI16 ||
                                     tensor.dtype == DType::kU16);
  }

  bool IsTaken(const StoredTensor& tensor) const { return taken_.Find(&tensor) != nullptr; }
  // Returns whether the tensor was free.
  bool Take(const StoredPtr& tensor) { return taken_.Insert(tensor.get(), true).second; }

  // Notes it against `tensor` if `step` fails.
  template <typename Step>
  void Attempt(const StoredPtr& tensor, const Step& step) {
    try {
      step();
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIo) throw;
      failures_.push_back({tensor, error});
    }
  }

  void Add(Weight weight) {
    const StoredTensor& codes = *weight.stored[0];
    if (weight.name != codes.name && input_.Find(weight.name)) {
      Fail(ErrorKind::kCorrupt, input_.FileOf(codes),
           "tensor {} is stored both as it is and as {}; {}", Quoted(weight.name),
           Quoted(codes.name), kAsStored);
    }
    for (const StoredPtr& stored : weight.stored) Take(stored);
    if (const StoredPtr& scales = weight.encoding->row_divisors; scales && Take(scales)) {
      result_.activation_scales.push_back(scales);
    }
    result_.weights.push_back(std::move(weight));
  }

  void AddWeight(const StoredPtr& tensor) {
    Attempt(tensor, [&] {
      for (const Recogniser recognise : kRecognisers) {
        if (auto weight = recognise(tensor, input_)) return Add(std::move(*weight));
      }
    });
  }

  void AddSubclass(const Subclass& subclass) {
    any_subclass_ = true;
    try {
      Add(RecogniseTorchao(subclass, input_));
    } catch (const Error& error) {
      Refusal& refusal = RefusalFor(subclass.name, error);
      for (const auto& [name, tensor] : subclass.tensors) {
        if (Take(tensor)) refusal.stored.push_back(tensor);
      }
      std::ranges::stable_partition(refusal.stored, [](const StoredPtr& tensor) {
        return CanBeCodes(*tensor) &&
               !IsLikeScale(tensor->name.substr(tensor->name.rfind('.') + 1));
      });
    }
  }

  Companions& companions() { return companions_ ? *companions_ : companions_.emplace(rest_); }

  // Finds codes by the scales beside them, under names that no scheme of ours has.
  void LookForOtherScales() {
    const auto refuse = [&](const StoredPtr& codes, const StoredPtr& scale) {
      if (scale) Attempt(codes, [&] { FailScaled(*codes, *scale, input_); });
    };
    for (const StoredPtr* codes : unexplained_) refuse(*codes, companions().ScaleOf(**codes));
    for (const Weight& weight : result_.weights) {
      if (weight.is_inferred) refuse(weight.stored[0], companions().AnyOf(*weight.stored[0]));
    }
  }

  // The first error for a name stands. A plain tensor of that name is refused along with it.
  Refusal& RefusalFor(const std::string& name, const Error& error) {
    const auto [place, is_new] = refused_.try_emplace(name, result_.refusals.size());
    if (is_new) result_.refusals.push_back({name, error});
    Refusal& refusal = result_.refusals[place->second];
    if (const StoredPtr own = input_.Find(name); own && Take(own)) refusal.stored.push_back(own);
    return refusal;
  }

  // Turns the failures into refusals, each with the tensors that seem to belong to its weight.
  void Refuse() {
    if (failures_.empty()) return;
    std::unordered_map<std::string_view, const Weight*> weights;
    for (const Weight& weight : result_.weights) weights[weight.name] = &weight;
    // A scale that is left without its weight may look like codes itself.
    std::ranges::stable_partition(failures_, [](const Failure& failure) {
      const std::string& name = failure.tensor->name;
      return !IsLikeScale(name.substr(name.rfind('.') + 1));
    });
    for (const auto& [tensor, error] : failures_) {
      const std::string name = LogicalName(*tensor);
      const auto weight = weights.find(name);
      const bool recognised = weight != weights.end();
      if (IsTaken(*tensor) && !(recognised && weight->second->stored[0] == tensor)) continue;
      // Some weight needs this tensor, and nothing says which.
      if (!recognised && !CanBeCodes(*tensor) && !input_.Find(name) && !refused_.contains(name)) {
        throw Error(error);
      }
      const bool is_new = !refused_.contains(name);
      Refusal& refusal = RefusalFor(name, error);
      if (recognised && is_new) refusal.stored = weight->second->stored;
      if (Take(tensor)) refusal.stored.push_back(tensor);
      for (StoredPtr& companion : companions().Take(name)) {
        if (Take(companion)) refusal.stored.push_back(std::move(companion));
      }
    }
    std::erase_if(result_.weights, [&](const Weight& w) { return refused_.contains(w.name); });
  }

  // The model may have a place for such a tensor, so it is no reason to refuse the weight.
  void WarnOfLookalikes() {
    std::erase_if(unexplained_, [&](const StoredPtr* codes) { return IsTaken(**codes); });
    const std::vector<Lookalike> found = FindLookalikes(unexplained_, rest_);
    if (found.empty()) return;
    std::vector<std::string> weights;
    weights.reserve(found.size());
    for (const Lookalike& lookalike : found) weights.push_back(lookalike.weight->name);
    result_.warnings.push_back(fmt::format(
        "{}: these FP8 weights count as plain numbers, which is wrong if a tensor beside them "
        "such as {} is their scale: {}",
        Printable(input_.catalog().path), Quoted(found[0].scale->name), QuotedList(weights)));
  }

  void PlaceActivationScales() {
    FlatMap<std::string_view, Weight*> by_name;
    std::vector<std::string> unplaced;
    const std::string& family = result_.config.family;
    for (const StoredPtr* tensor : rest_) {
      if (!failures_.empty() && IsTaken(**tensor)) continue;
      PlaceActivationScale(*tensor, by_name, result_);
      const std::string& name = (*tensor)->name;
      if (!family.empty() &&
          (name.ends_with(".act.scales") || name.ends_with(".gelu_impl.scales"))) {
        unplaced.push_back(name);
      }
    }
    if (unplaced.empty()) return;
    result_.warnings.push_back(fmt::format(
        "{}: no weight takes these scales, so the model must divide its activations by them: {}",
        Printable(input_.catalog().path), QuotedList(unplaced)));
  }

  const RecogniserInput& input_;
  const std::vector<StoredPtr>& tensors_;
  const Method& method_;
  Recognition& result_;
  FlatMap<const StoredTensor*, bool> taken_;
  bool any_subclass_ = false;
  std::vector<const StoredPtr*> rest_;         // What no weight took.
  std::vector<const StoredPtr*> unexplained_;  // Those of them that can be codes.
  std::vector<Failure> failures_;
  std::unordered_map<std::string, size_t> refused_;  // The places of the refusals.
  std::optional<Companions> companions_;
};

void FindWeights(const RecogniserInput& input, Recognition& result) {
  const Config& config = result.config;
  const auto method = std::ranges::find(kMethods, config.family, &Method::name);
  if (method == kMethods.end()) {
    FailUnsupported(config.path, "the model is quantized with " + Quoted(config.method));
  }
  if (method->check != nullptr) method->check(config);
  if (const std::vector<std::string> unknown = CheckKeys(config); !unknown.empty()) {
    result.warnings.push_back(fmt::format(
        "{}: tensorhaul does not know these keys of the quantization config, and the values are "
        "wrong if one of them changes the scheme: {}",
        Printable(config.path), QuotedList(unknown, kMostKeysNamed)));
  }
  if (Word(config.json["export"]["weight_format"]) == "fake_quantized") {
    result.warnings.push_back(Printable(config.path) +
                              ": this Quark export is fake_quantized, so the weights are read as "
                              "stored and their scales are not applied; they are the quantized "
                              "model's only if it was frozen before the export");
  }
  CheckComfy(input);
  Sorter(input, *method, result).Run();
}

}  // namespace

Recognition Recognise(const Catalog& catalog, const RecogniseOptions& options) {
  if (options.block_size && std::ranges::min(*options.block_size) < 1) {
    Fail(ErrorKind::kInvalidArgument, "", "the block size must be positive");
  }
  Recognition result;
  try {
    result.config = Config::Find(catalog);
    FindWeights(RecogniserInput(catalog, result.config, options), result);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIo) throw;
    result.weights.clear();
    result.refusals.clear();
    result.activation_scales.clear();
    result.problem = error;
  }
  return result;
}

}  // namespace tensorhaul::quant
