#include "api/matching/translation.h"

#include <unordered_set>

#include "api/view.h"

namespace tensorhaul::api {

Translated Translate(const Chosen& chosen, std::span<const std::string> names,
                     std::span<const model::Family> families,
                     const internal::Translation& translation) {
  const Checkpoint::State& from = chosen.checkpoint().state();
  std::vector<bool> touched(families.size());
  for (const auto& [family, name] : translation.renamed) touched.at(family) = true;
  for (const auto& made : translation.made) {
    for (const size_t family : made.families) touched.at(family) = true;
  }
  std::vector<views::LogicalTensor> tensors;
  std::vector<bool> is_alias;
  std::vector<std::pair<size_t, size_t>> origins;
  std::unordered_set<std::string> taken;
  const auto add = [&](const views::LogicalTensor& tensor, std::string name, bool alias) {
    if (!taken.insert(name).second) return false;
    tensors.emplace_back(tensor).name = std::move(name);
    is_alias.push_back(alias);
    return true;
  };
  const auto keep = [&](size_t position, std::string name) {
    if (add(from.tensors[position], std::move(name), chosen.is_alias()[position])) {
      origins.emplace_back(tensors.size() - 1, position);
    }
  };
  for (size_t family = 0; family < families.size(); ++family) {
    if (touched[family]) continue;
    for (const auto& [number, i] : families[family].members) keep(i, names[i]);
  }
  for (const auto& [family, name] : translation.renamed) {
    for (const auto& [number, i] : families[family].members) {
      keep(i, families[family].of_experts ? model::WithExpertNumber(name, number) : name);
    }
  }
  for (const auto& made : translation.made) {
    if (!add(made.view.state().tensor, made.name, false)) continue;
    for (const size_t family : made.families) {
      for (const auto& [number, i] : families[family].members) {
        origins.emplace_back(tensors.size() - 1, i);
      }
    }
  }
  return {Composed(from.source, std::move(tensors)), std::move(is_alias), std::move(origins)};
}

}  // namespace tensorhaul::api
