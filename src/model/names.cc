#include "model/names.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "base/flat_map.h"
#include "base/text.h"
#include "model/architecture.h"
#include "model/wrappers.h"

namespace tensorhaul::model {
namespace {

// Parts of a parameter's name, and what files of the same models have in their place.
constexpr auto kExpertAliases = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".mlp.", ".block_sparse_moe."},
    {".block_sparse_moe.", ".mlp."},
    {".mlp.router.", ".block_sparse_moe.gate."},
});
// A weight norm's magnitude and direction: their old endings, and those of the parametrization.
constexpr auto kWeightNormEndings = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"_g", ".original0"}, {"_v", ".original1"}});
constexpr std::string_view kParametrizations = "parametrizations.";
// PEFT keeps a module that it trains whole twice.
constexpr std::string_view kFrozenCopy = "original_module.";
constexpr std::string_view kTrainedCopy = "modules_to_save.";

std::string BeforeLastComponent(std::string name, std::string_view part) {
  return name.insert(name.rfind('.') + 1, part);
}

// Calls `visit` with the list and the module of each numbered component, until it returns false.
template <typename Visit>
void ForEachNumbered(std::string_view name, const Visit& visit) {
  for (auto found = FirstNumber(name); found; found = FirstNumber(name, found->module.size() + 1)) {
    if (!visit(name.substr(0, found->module.rfind('.') + 1), found->module)) return;
  }
}

}  // namespace

std::vector<std::string> OtherNames(const std::string& name, bool beside_adapters) {
  std::vector<std::string> names;
  for (const auto& [ours, theirs] : kExpertAliases) {
    // The leading dot lets a name begin with the part.
    std::string alias = "." + name;
    const size_t at = alias.rfind(ours);
    if (at != std::string::npos) names.push_back(alias.replace(at, ours.size(), theirs).substr(1));
  }
  for (const auto& [old_ending, new_ending] : kWeightNormEndings) {
    if (const auto weight = WithoutSuffix(name, old_ending)) {
      names.push_back(BeforeLastComponent(std::string(*weight), kParametrizations) += new_ending);
    }
    if (const auto weight = WithoutSuffix(name, new_ending)) {
      names.push_back(WithoutPart(std::string(*weight), kParametrizations) += old_ending);
    }
  }
  if (name.ends_with(".lora_magnitude_vector.weight"))
    names.push_back(name.substr(0, name.rfind('.')));
  // An adapter's file has the trained copy under the plain name.
  if (std::string plain = NameInBaseModel(name); plain == name) {
    names.push_back(BeforeLastComponent(name, kFrozenCopy));
  } else if (!beside_adapters || Contains(name, kTrainedCopy)) {
    names.push_back(std::move(plain));
  }
  return names;
}

std::string NameInBaseModel(std::string name) {
  return WithoutPart(WithoutPart(std::move(name), kFrozenCopy), kTrainedCopy);
}

bool LooksLikeEmbedding(std::string_view name) {
  const std::string_view module = name.substr(0, name.rfind('.'));
  const std::string_view own = module.substr(module.rfind('.') + 1);
  return IsTokenEmbedding(name) ||
         (Contains(own, "emb") && !Contains(own, "out") && !Contains(own, "unemb"));
}

std::vector<std::string> UnreadAdapters(std::span<const std::string_view> read,
                                        std::span<const std::string_view> unread,
                                        std::span<const std::string> parameters) {
  // Whatever the method, its tensors lie beside the layer that it wraps.
  std::unordered_set<std::string> wrapped;
  for (const std::string_view name : read) {
    if (const auto module = AdaptedModule(name)) wrapped.insert(Unwrapped(*module));
  }
  if (wrapped.empty() && std::ranges::none_of(unread, IsPeftTensor)) return {};
  std::unordered_set<std::string> owners;
  for (const std::string& name : parameters) {
    owners.insert(NameInBaseModel(Unwrapped(name.substr(0, name.rfind('.') + 1))));
  }
  std::vector<std::string> adapters;
  for (const std::string_view name : unread) {
    const std::string plain = Unwrapped(name);
    for (size_t dot = 0; (dot = plain.find('.', dot)) != std::string::npos; ++dot) {
      const std::string module = plain.substr(0, dot + 1);
      if (!wrapped.contains(module) && !(IsPeftTensor(name) && owners.contains(module))) continue;
      adapters.emplace_back(name);
      break;
    }
  }
  return adapters;
}

std::vector<std::string> UnreadLayers(std::span<const std::string_view> read,
                                      std::span<const std::string_view> unread) {
  if (unread.empty()) return {};
  // A list ends in a dot or is empty, so it is never taken for a module.
  FlatMap<std::string_view, bool> is_read;
  for (const std::string_view name : read) {
    ForEachNumbered(name, [&](std::string_view list, std::string_view module) {
      if (is_read.Insert(module, true).second) is_read.Insert(list, true);
      return true;
    });
  }
  std::vector<std::string> layers;
  for (const std::string_view name : unread) {
    ForEachNumbered(name, [&](std::string_view list, std::string_view module) {
      const auto [was_read, is_new] = is_read.Insert(module, false);
      if (is_new && is_read.Find(list) != nullptr) layers.emplace_back(module);
      return *was_read;
    });
  }
  std::ranges::sort(layers, NaturalLess);
  return layers;
}

}  // namespace tensorhaul::model
