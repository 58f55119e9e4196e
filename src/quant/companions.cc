#include "quant/companions.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/dtypes.h"
#include "base/text.h"

namespace tensorhaul::quant {
namespace {

constexpr auto kScaleWords = std::to_array<std::string_view>(
    {"scal", "amax", "absmax", "zero", "scb", "step_size", "exponent", "quant_state"});
// These scale something else.
constexpr auto kOtherWords = std::to_array<std::string_view>(
    {"input", "output", "act_", "_act", "activation", "logit", "loss", "layer_scale", "k_scale",
     "v_scale", "kv_scale", "q_scale", "scaled_fp8", "rescal", "grayscal", "grad_scal"});
constexpr auto kCompanionWords = std::to_array<std::string_view>(
    {"quant", "g_idx", "weight_shape", "weight_format", "biases", "shift", "offset", "zp"});
constexpr auto kQuantizerWords = std::to_array<std::string_view>({"quant", "fp8_meta"});
constexpr auto kOptimizerWords = std::to_array<std::string_view>({"state", "exp_avg", "moment"});
// The last parts of names that stand for a weight's codes, beside those with "weight" in them.
constexpr auto kWeightNames =
    std::to_array<std::string_view>({"kernel", "embedding", "w", "w_q", "wq", "qw", "qdata",
                                     "_data", "int_data", "float8_data", "quantized_data"});
// The endings that schemes put in place of ".weight".
constexpr auto kModuleEndings = std::to_array<std::string_view>(
    {".qweight", ".weight_packed", ".weight_scale_2", ".weight.absmax", ".SCB", ".scale_weight",
     ".comfy_quant", ".pre_quant_scale", ".input_quantizer._pre_quant_scale", "._pre_quant_scale",
     ".svdquant_lora_a", ".scale_packed", ".weight._data._data", "._weight_qdata"});

bool HasAny(std::string_view text, std::span<const std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return Contains(text, word); });
}

std::string_view LeafOf(std::string_view name) { return name.substr(name.find_last_of("./") + 1); }

// With its dot, or empty at the top level.
std::string_view ModuleOf(std::string_view name) {
  return name.substr(0, name.find_last_of("./") + 1);
}

bool IsLikeWeight(std::string_view name) {
  const std::string leaf = Lowercase(LeafOf(name));
  return ((Contains(leaf, "weight") || leaf.starts_with("w_")) && !IsLikeScale(leaf)) ||
         std::ranges::count(kWeightNames, leaf) > 0;
}

// An optimizer's state may lie under the name of its weight.
bool IsOptimizerState(std::string_view name) {
  const bool under_state =
      name.starts_with("state.") || Contains(name, ".state.") || Contains(name, "optim");
  return !IsLikeWeight(name) && (under_state || HasAny(LeafOf(name), kOptimizerWords));
}

// Whether the name is that of a part of a weight, which was saved as a tuple, a dict or an object.
bool IsInsideWeight(std::string_view name) {
  return ModuleOf(name).ends_with(".weight.") && !Contains(name, "optim") &&
         !IsOptimizerState(name);
}

std::string_view AfterFirstComponent(std::string_view name) {
  return name.substr(name.find('.') + 1);
}

bool HasShapeOfScale(const Dims& shape, const Dims& weight) {
  const int64_t count = ElementCount(shape);
  const int64_t codes = ElementCount(weight);
  if (count == 0 || count >= codes) return false;
  return count == 1 || count == weight.front() || count == weight.back() ||
         count == codes / weight.back() ||
         (shape.size() == weight.size() && std::ranges::equal(shape, weight, std::less_equal()));
}

}  // namespace

bool IsLikeScale(std::string_view part) {
  const std::string lower = Lowercase(part);
  // "block_scale" has "k_scale" in it, but not as a word.
  const auto has_other = [&](std::string_view word) {
    const size_t at = lower.find(word);
    return at != std::string::npos &&
           (at == 0 || word[0] == '_' || lower[at - 1] == '.' || lower[at - 1] == '_');
  };
  return HasAny(lower, kScaleWords) && std::ranges::none_of(kOtherWords, has_other);
}

std::string LogicalName(const StoredTensor& tensor) {
  const std::string& name = tensor.name;
  for (const std::string_view ending : kModuleEndings) {
    if (const auto module = WithoutSuffix(name, ending)) return std::string(*module) + ".weight";
  }
  if (IsInsideWeight(name)) return name.substr(0, name.rfind('.'));
  const bool blocks =
      tensor.dtype == DType::kU8 && (name.ends_with("_blocks") || name.ends_with(".blocks"));
  return blocks ? name.substr(0, name.size() - std::string_view("_blocks").size()) : name;
}

std::vector<Lookalike> FindLookalikes(const std::vector<const StoredPtr*>& codes,
                                      const std::vector<const StoredPtr*>& tensors) {
  std::unordered_map<std::string_view, const StoredTensor*> weights;
  for (const StoredPtr* tensor : codes) {
    const StoredTensor& weight = **tensor;
    if (IsFp8(weight.dtype) && weight.shape.size() > 1 && IsLikeWeight(weight.name)) {
      weights.emplace(ModuleOf(weight.name), &weight);
    }
  }
  std::vector<Lookalike> found;
  for (size_t i = 0; i < tensors.size() && !weights.empty(); ++i) {
    const StoredTensor& scale = **tensors[i];
    const std::string_view leaf = LeafOf(scale.name);
    if (!IsWideFloat(scale.dtype) || leaf == "b" || Contains(leaf, "bias") ||
        HasAny(leaf, kOtherWords) || IsLikeWeight(scale.name) || IsOptimizerState(scale.name)) {
      continue;
    }
    const auto weight = weights.find(ModuleOf(scale.name));
    if (weight == weights.end() || !HasShapeOfScale(scale.shape, weight->second->shape)) continue;
    found.push_back({weight->second, &scale});
    weights.erase(weight);
  }
  return found;
}

Companions::Companions(const std::vector<const StoredPtr*>& tensors) {
  // A companion's name adds at most this many dots and underscores to its weight's.
  constexpr int kMostCuts = 6;
  for (const StoredPtr* tensor : tensors) {
    const std::string_view name = (*tensor)->name;
    if (name.ends_with(".bias")) continue;
    if (name.ends_with(".weight")) {
      const std::string_view first = name.substr(0, name.find('.'));
      if (first.ends_with("scales")) in_parallel_.emplace(AfterFirstComponent(name), *tensor);
      continue;
    }
    const auto add = [&](Index& index, std::string_view key, bool is_scale) {
      Entry& entry = index[key];
      entry.all.push_back(*tensor);
      if (is_scale && !entry.scale) entry.scale = *tensor;
    };
    size_t cut = name.size();
    for (int cuts = 0; cuts < kMostCuts && cut != 0; ++cuts) {
      cut = name.find_last_of("._/", cut - 1) + 1;
      const std::string_view start = name.substr(0, cut);
      const std::string_view rest = name.substr(cut);
      cut -= cut > 0 ? 1 : 0;
      // Only a quantizer's own module may lie in between.
      if (const size_t dot = rest.find_first_of("./");
          dot != std::string_view::npos && !HasAny(rest.substr(0, dot), kQuantizerWords)) {
        continue;
      }
      const bool continues_weight = (start.ends_with("weight_") || start.ends_with(".weight.")) &&
                                    IsWideFloat((*tensor)->dtype) && rest != "bias" &&
                                    !HasAny(rest, kOtherWords);
      const bool is_scale = continues_weight || IsLikeScale(rest);
      if (!is_scale && !HasAny(rest, kCompanionWords)) continue;
      if (!start.empty()) add(by_weight_, name.substr(0, cut), is_scale);
      if (start.empty() || start.back() != '_') add(by_module_, start, is_scale);
    }
  }
}

StoredPtr Companions::ScaleOf(const StoredTensor& codes) const {
  if (by_weight_.empty() && by_module_.empty() && in_parallel_.empty()) return nullptr;
  if (IsOptimizerState(codes.name) || Contains(LeafOf(codes.name), "mask")) return nullptr;
  const auto find = [&](const Index& index, std::string_view key) {
    const auto entry = index.find(key);
    return entry == index.end() || entry->second.scale.get() == &codes ? nullptr
                                                                       : entry->second.scale;
  };
  const std::string logical = LogicalName(codes);
  const bool like_weight = IsLikeWeight(codes.name) || IsInsideWeight(codes.name);
  // Tokens, indices and images have such types too.
  const bool may_be_weight =
      IsFp8(codes.dtype) || codes.dtype == DType::kI8 ||
      HasAny(codes.name, std::array<std::string_view, 2>{"proj", "experts."});
  if (!like_weight && !may_be_weight) return nullptr;
  // Packed codes may be flat, but so are the weights of samples and of a graph's edges.
  if (codes.shape.size() < 2 && LeafOf(logical) != "weight") return nullptr;
  if (StoredPtr scale = find(by_weight_, logical)) return scale;
  if (!like_weight) return nullptr;
  StoredPtr scale = find(by_module_, ModuleOf(codes.name));
  if (!scale) scale = find(by_module_, ModuleOf(logical));
  if (const auto module = WithoutSuffix(logical, ".weight"); module && !scale) {
    scale = find(by_weight_, *module);
    for (const std::string_view name : {std::string_view(logical), AfterFirstComponent(logical)}) {
      const auto parallel = in_parallel_.find(name);
      if (!scale && parallel != in_parallel_.end()) scale = parallel->second;
    }
  }
  // A model that was cast to FP8 as a whole may have a parameter of such a name.
  return scale && IsFp8(codes.dtype) && scale->dtype == codes.dtype ? nullptr : scale;
}

StoredPtr Companions::AnyOf(const StoredTensor& codes) const {
  if (StoredPtr scale = ScaleOf(codes)) return scale;
  const auto entry = by_module_.find(ModuleOf(codes.name));
  if (entry == by_module_.end()) return nullptr;
  for (const StoredPtr& companion : entry->second.all) {
    if (!HasAny(LeafOf(companion->name), kOtherWords)) return companion;
  }
  return nullptr;
}

std::vector<StoredPtr> Companions::Take(const std::string& weight) {
  std::vector<StoredPtr> taken;
  const auto take = [&](Index& index, std::string_view key) {
    const auto entry = index.find(key);
    if (entry == index.end()) return;
    taken.insert(taken.end(), entry->second.all.begin(), entry->second.all.end());
    entry->second.all.clear();
  };
  take(by_weight_, weight);
  if (IsLikeWeight(weight)) take(by_module_, ModuleOf(weight));
  return taken;
}

}  // namespace tensorhaul::quant
