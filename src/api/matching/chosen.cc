#include "api/matching/chosen.h"

#include <algorithm>

#include "api/matching/load_layout.h"
#include "catalog/value_tree.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;
using NamedValues = std::vector<std::pair<std::string, Value>>;

std::vector<LogicalTensor> RecordedAliases(const Checkpoint::State& state) {
  std::vector<LogicalTensor> aliases;
  if (state.is_composed) return aliases;
  for (const auto& [name, kept] : state.source->catalog.metadata) {
    const LogicalTensor* tensor = state.Find(kept);
    if (tensor != nullptr && state.Find(name) == nullptr) aliases.emplace_back(*tensor).name = name;
  }
  return aliases;
}

void AddValues(const Value& value, const std::string& path, NamedValues& values) {
  if (const std::vector<Value>* entries = EntriesOf(value)) {
    for (size_t i = 0; i + 1 < entries->size(); i += 2) {
      const std::string key = KeyName((*entries)[i], i / 2);
      AddValues((*entries)[i + 1], JoinPath(path, key), values);
    }
  } else if (value.kind == Value::Kind::kList || value.kind == Value::Kind::kTuple) {
    for (size_t i = 0; i < value.items.size(); ++i) {
      AddValues(value.items[i], JoinPath(path, std::to_string(i)), values);
    }
  } else if (!HoldsTensor(value)) {
    values.emplace_back(path, value);
  }
}

}  // namespace

Chosen::Chosen(const Checkpoint& whole, const internal::Naming& naming,
               std::span<const internal::Parameter> parameters)
    : whole_(whole),
      prefix_(naming.select.empty() ? "" : naming.select + "."),
      renamer_(naming.rename),
      checkpoint_(whole),
      is_alias_(whole.tensors().size()) {
  const Checkpoint::State& state = whole.state();
  std::vector<LogicalTensor> aliases = RecordedAliases(state);
  std::erase_if(aliases, [&](const auto& alias) { return !alias.name.starts_with(prefix_); });
  const bool may_lay_out = MayNeedLayout(naming, state.tensors, parameters);
  if (aliases.empty() && naming.select.empty() && renamer_.empty() && !may_lay_out) return;
  const std::string path = state.path.string();
  std::vector<LogicalTensor> tensors = state.tensors;
  tensors.insert(tensors.end(), aliases.begin(), aliases.end());
  if (!naming.select.empty()) model::KeepSubtree(tensors, naming.select, path);
  is_alias_.assign(tensors.size() - aliases.size(), false);
  is_alias_.resize(tensors.size(), true);
  if (LayOutForLoad(tensors, *state.source, naming, parameters, warnings_))
    is_alias_.assign(tensors.size(), false);
  if (!renamer_.empty()) {
    std::vector<std::string> value_names;
    for (auto& [name, value] : SelectedValues()) value_names.push_back(std::move(name));
    renamer_.Apply(tensors, std::move(value_names), path);
  }
  checkpoint_ = Composed(state.source, std::move(tensors));
}

NamedValues Chosen::SelectedValues() const {
  NamedValues values;
  const auto& tree = whole_.state().source->catalog.tree;
  if (tree != nullptr && !whole_.state().is_composed) AddValues(*tree, "", values);
  std::erase_if(values, [&](const auto& entry) { return !entry.first.starts_with(prefix_); });
  for (auto& [name, value] : values) name.erase(0, prefix_.size());
  return values;
}

NamedValues Chosen::Values() const {
  NamedValues values = SelectedValues();
  for (auto& [name, value] : values) name = renamer_.Apply(std::move(name));
  return values;
}

}  // namespace tensorhaul::api
