#include "api/output/replace_rules.h"

#include <algorithm>
#include <array>
#include <climits>

#include "base/fail.h"
#include "formats/dcp/reader.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/reader.h"
#include "formats/registry.h"
#include "formats/safetensors_per_rank/shard_metadata.h"
#include "io/store.h"
#include "quant/config.h"

namespace tensorhaul::api {
namespace {

using formats::hf_folder::ParseWeightsName;
using formats::hf_folder::WeightsName;

// The weights that a loader would take from among these names.
std::optional<WeightsName> PreferredWeights(const std::vector<std::string>& names) {
  std::optional<WeightsName> best;
  for (const std::string& name : names) {
    const auto weights = ParseWeightsName(name);
    if (weights && weights->is_standard() &&
        (!best || weights->precedence() < best->precedence())) {
      best = weights;
    }
  }
  return best;
}

// A broken checkpoint can be replaced too.
template <typename Read>
auto ReadOrDefault(const Read& read) -> decltype(read()) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIo) throw;
    return {};
  }
}

// A loader takes whichever of these it likes best, so two tokenizers' files must not mix.
bool IsVocabulary(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
       "tekken.json", "vocab.json", "vocab.txt", "merges.txt"});
  return std::ranges::count(kNames, name) > 0;
}

bool IsTokenList(std::string_view name) {
  return name == "added_tokens.json" || name == "special_tokens_map.json";
}

// These change what a model does, but may be the user's own work.
bool IsSetting(std::string_view name) {
  return name.starts_with("chat_template.") || name == "tokenizer_config.json" ||
         name == "generation_config.json" || name.ends_with("processor_config.json");
}

}  // namespace

bool HoldsCheckpoint(const io::Location& folder) {
  return std::ranges::any_of(folder.List(), [&](const std::string& name) {
    if (formats::IsRanksFileName(name)) return true;
    const auto weights = ParseWeightsName(name);
    // Python's path files end in .pth too.
    return weights && (weights->is_standard() || weights->extension == "safetensors" ||
                       ((folder / name).IsFile() && formats::IsCheckpointFile(folder / name)));
  });
}

std::string FileThatLoadersTake(const std::vector<std::string>& names) {
  std::string taken;
  for (const std::string& name : names) {
    const auto weights = ParseWeightsName(name);
    if (!weights || !weights->is_standard()) continue;
    if (weights->kind == WeightsName::Kind::kIndex) return name;
    taken = name;
  }
  return taken;
}

Json ConfigInFolder(const io::Location& folder) {
  if (!(folder / "config.json").IsFile()) return {};
  return ReadOrDefault([&] { return formats::hf_folder::ReadJsonFile(folder / "config.json"); });
}

Inheritance Inheritance::Of(const io::Location& folder, const std::string& own_stem,
                            bool is_quantized) {
  Inheritance inherited{own_stem};
  if (!folder.IsFolder()) return inherited;
  const std::vector<std::string> entries = folder.List();
  if (const auto old = PreferredWeights(entries)) inherited.stem = old->safetensors_stem();
  const Json kept = ConfigInFolder(folder);
  Json config = kept;
  config.Erase("transformers_weights");
  if (!is_quantized) quant::EraseFromModelConfig(config);
  if (config.Dump() != kept.Dump() ||
      (!is_quantized && std::ranges::any_of(entries, quant::IsConfigFileName))) {
    inherited.config = std::move(config);
  }
  return inherited;
}

std::unordered_set<std::string> OutdatedEntries(const io::Location& folder,
                                                const std::vector<std::string>& arriving,
                                                bool brings_config,
                                                std::vector<std::string>& warnings) {
  const std::vector<std::string> entries = folder.List();
  const auto old_weights = PreferredWeights(entries);
  const auto new_weights = PreferredWeights(arriving);
  // Any model file would be preferred to a layout that ranks write.
  int last_outdated = new_weights ? new_weights->precedence() : INT_MAX;
  if (old_weights) last_outdated = std::max(last_outdated, old_weights->precedence());
  const bool new_config = std::ranges::count(arriving, "config.json") > 0;
  const bool new_tokenizer = std::ranges::any_of(arriving, IsVocabulary);

  std::unordered_set<std::string> outdated;
  std::vector<std::string> others;
  std::vector<std::string> settings;
  std::vector<std::string> old_tokenizer;
  for (const std::string& entry : entries) {
    const auto weights = ParseWeightsName(entry);
    if ((folder / entry).IsFolder()) continue;
    if (formats::dcp::IsFileName(entry) || formats::safetensors_per_rank::IsFileName(entry) ||
        (new_config && quant::IsConfigFileName(entry))) {
      outdated.insert(entry);
    } else if (new_tokenizer && (IsVocabulary(entry) || IsTokenList(entry))) {
      outdated.insert(entry);
      if (std::ranges::count(arriving, entry) == 0) old_tokenizer.push_back(entry);
    } else if (weights && weights->is_standard() && weights->precedence() <= last_outdated) {
      outdated.insert(entry);
      if (weights->kind != WeightsName::Kind::kIndex) continue;
      for (const auto& file :
           ReadOrDefault([&] { return formats::hf_folder::ReadIndex(folder / entry); }).files) {
        if (ParseWeightsName(file)) outdated.insert(file);
      }
    } else if (weights) {
      others.push_back(entry);
    } else if ((new_tokenizer || brings_config) && std::ranges::count(arriving, entry) == 0 &&
               (IsSetting(entry) || IsVocabulary(entry) || IsTokenList(entry))) {
      settings.push_back(entry);
    }
  }
  // Without its weights, an adapter's config would keep transformers from loading the model.
  const auto is_adapter = [](const std::string& name) { return name.starts_with("adapter_model"); };
  if (std::ranges::any_of(outdated, is_adapter) && std::ranges::none_of(arriving, is_adapter) &&
      new_config) {
    outdated.insert("adapter_config.json");
  }
  if (!old_tokenizer.empty()) {
    warnings.push_back(
        fmt::format("{}: these were removed, since the new tokenizer replaces them: {}",
                    Printable(folder.key()), QuotedList(old_tokenizer)));
  }
  if (!settings.empty()) {
    warnings.push_back(
        fmt::format("{}: these were left as they are, and apply to the new model: {}",
                    Printable(folder.key()), QuotedList(settings)));
  }
  std::erase_if(others, [&](const std::string& name) {
    return outdated.contains(name) || std::ranges::count(arriving, name) > 0;
  });
  if (!others.empty()) {
    warnings.push_back(fmt::format("{}: these other weights were left as they are: {}",
                                   Printable(folder.key()), QuotedList(others)));
  }
  return outdated;
}

}  // namespace tensorhaul::api
