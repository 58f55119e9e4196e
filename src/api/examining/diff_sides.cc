#include "api/examining/diff_sides.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_set>
#include <utility>

#include "api/adapters.h"
#include "api/examining/saved_values.h"
#include "api/layouts.h"
#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "model/experts.h"
#include "model/renaming.h"
#include "model/wrappers.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;
using Warnings = std::vector<std::string>;

ComparedSide OpenSide(const io::Location& path, const DiffSide& own, const DiffOptions& options) {
  SourceOptions how = options.source;
  if (!path.IsFolder()) how.weights = how.variant = "";
  OpenedCheckpoint source = OpenedCheckpoint::Open(path, how, options.job);
  for (const quant::Refusal& refusal : source.quantization.refusals) {
    if (refusal.error.kind() != ErrorKind::kUnsupported) throw Error(refusal.error);
  }
  std::vector<LogicalTensor> tensors = source.Understood();
  return {std::move(source), own, std::move(tensors)};
}

// The names under a subtree, without it and without what wrappers have added.
std::vector<std::string> NamesUnder(const ComparedSide& side, const std::string& subtree) {
  const std::string prefix = subtree.empty() ? "" : subtree + ".";
  std::vector<std::string> names;
  for (const LogicalTensor& tensor : side.tensors) {
    if (tensor.name.starts_with(prefix))
      names.push_back(model::Unwrapped(std::string_view(tensor.name).substr(prefix.size())));
  }
  return names;
}

int64_t CountCommon(const std::vector<std::string>& a, const std::vector<std::string>& b) {
  const std::unordered_set<std::string_view> names(a.begin(), a.end());
  return std::ranges::count_if(b, [&](const std::string& name) { return names.contains(name); });
}

// A run keeps its model under "model", and the names of its export start with that word too.
void ChooseSubtrees(const std::string& subtree, ComparedSide& a, ComparedSide& b) {
  if (!a.options.select.empty() || !b.options.select.empty()) {
    Fail(ErrorKind::kInvalidArgument, "",
         "select either for both sides or for each, not both ways");
  }
  const std::array<std::vector<std::string>, 2> of_a = {NamesUnder(a, ""), NamesUnder(a, subtree)};
  const std::array<std::vector<std::string>, 2> of_b = {NamesUnder(b, ""), NamesUnder(b, subtree)};
  // If no name is common yet, a layout or a rule is to make some. Those are for a run.
  const auto is_run = [](const ComparedSide& side) { return side.source.catalog.config.is_null(); };
  const bool has_a = !of_a[1].empty();
  const bool has_b = !of_b[1].empty();
  std::pair<bool, bool> best = {has_a && (!has_b || is_run(a) || !is_run(b)),
                                has_b && (!has_a || is_run(b) || !is_run(a))};
  if (!has_a && !has_b) best = {true, true};
  int64_t most = 0;
  for (const auto& choice : {std::pair(true, true), {true, false}, {false, true}}) {
    const int64_t common = CountCommon(of_a.at(choice.first), of_b.at(choice.second));
    if (common > most) best = choice;
    most = std::max(most, common);
  }
  // Some frameworks' runs have no such subtree, and then it is not their export that is meant.
  const bool only_export_has = has_a != has_b && is_run(a) != has_a && is_run(b) != has_b;
  if (only_export_has && 2 * most < std::ssize(has_a ? of_a[1] : of_b[1])) return;
  if (best.first) a.options.select = subtree;
  if (best.second) b.options.select = subtree;
}

// Returns whether a layout was applied.
bool LayOutSide(ComparedSide& side, const ComparedSide& other, bool may_recognise,
                Warnings& warnings) {
  const Catalog& catalog = side.source.catalog;
  const bool has_own = model::IsModelConfig(catalog.config);
  const Json& config = has_own ? catalog.config : other.source.catalog.config;
  if (side.options.layout.empty() && !(may_recognise && model::IsModelConfig(config))) return false;
  const auto table = ChooseLayout(side.options.layout, NamesOf(side.tensors), catalog, config);
  if (!table) return false;
  model::LaidOut result =
      LayOutModel(*table, side.source, config, std::move(side.tensors), warnings);
  CheckNamesDiffer(result, catalog.path);
  side.tensors = std::move(result.made);
  std::ranges::move(result.unused, std::back_inserter(side.tensors));
  return true;
}

// An export has lost what wrappers added to the run's names.
void UnwrapSides(ComparedSide& a, ComparedSide& b, Warnings& warnings) {
  std::vector<std::string> of_a = NamesOf(a.tensors);
  std::vector<std::string> of_b = NamesOf(b.tensors);
  const int64_t before = CountCommon(of_a, of_b);
  if (!model::UnwrapBoth(of_a, of_b) || CountCommon(of_a, of_b) <= before) return;
  for (size_t i = 0; i < of_a.size(); ++i) a.tensors[i].name = std::move(of_a[i]);
  for (size_t i = 0; i < of_b.size(); ++i) b.tensors[i].name = std::move(of_b[i]);
  warnings.emplace_back("the names are compared without what wrappers of the model had added");
}

// transformers holds fused experts, and saves them split.
void SplitExpertsLike(ComparedSide& side, const ComparedSide& other, Warnings& warnings) {
  const auto has_experts = [](const ComparedSide& one, bool are_split) {
    return std::ranges::any_of(one.tensors, [&](const LogicalTensor& tensor) {
      const auto name = model::ExpertName::Parse(tensor.name);
      return name && name->number.has_value() == are_split;
    });
  };
  if (!has_experts(side, false) || has_experts(other, false) || !has_experts(other, true)) return;
  try {
    std::vector<LogicalTensor> tensors = side.tensors;
    model::RegroupExperts(tensors, false, {}, other.source.catalog, warnings);
    side.tensors = std::move(tensors);
    warnings.push_back(fmt::format("the fused experts of {} are compared one by one",
                                   Quoted(WithoutSecrets(side.source.catalog.path))));
  } catch (const Error& error) {
    warnings.push_back(fmt::format("the experts are fused in one side only: {}", error.what()));
  }
}

// A pattern must match in one side at least.
void FilterSides(ComparedSide& a, ComparedSide& b, const DiffOptions& options) {
  if (options.include.empty() && options.exclude.empty()) return;
  std::vector<LogicalTensor> names;
  for (ComparedSide* side : {&a, &b}) {
    for (const LogicalTensor& tensor : side->tensors) names.push_back({.name = tensor.name});
    std::erase_if(side->tensors, [&](const LogicalTensor& tensor) {
      return !model::PassesFilter(tensor.name, options.include, options.exclude);
    });
  }
  model::Filter(names, options.include, options.exclude, a.source.catalog.path);
}

void SuggestSubtree(const ComparedSide& side, const ComparedSide& other, Warnings& warnings) {
  constexpr size_t kMostTried = 32;
  std::set<std::string> keys;
  for (const LogicalTensor& tensor : side.tensors) {
    if (keys.size() < kMostTried) keys.insert(tensor.name.substr(0, tensor.name.find('.')));
  }
  const std::vector<std::string> theirs = NamesUnder(other, "");
  for (const std::string& key : keys) {
    if (CountCommon(NamesUnder(side, key), theirs) == 0) continue;
    warnings.push_back(fmt::format(
        "the names do not match, but some under {} in {} do; --select (select= in Python) "
        "takes that off",
        Quoted(JoinPath(side.options.select, key)),
        Quoted(WithoutSecrets(side.source.catalog.path))));
  }
}

}  // namespace

std::pair<ComparedSide, ComparedSide> OpenSides(const std::filesystem::path& a_path,
                                                const std::filesystem::path& b_path,
                                                const DiffOptions& options, Warnings& warnings) {
  ComparedSide a = OpenSide(io::Locate(a_path), options.a, options);
  ComparedSide b = OpenSide(io::Locate(b_path), options.b, options);
  if (!options.select.empty()) ChooseSubtrees(options.select, a, b);
  for (ComparedSide* side : {&a, &b}) {
    const Catalog& catalog = side->source.catalog;
    warnings.insert(warnings.end(), catalog.warnings.begin(), catalog.warnings.end());
    if (const std::string why = side->source.WhatStaysStored(); !why.empty())
      warnings.push_back("compared as stored: " + why);
    side->values = SavedValuesOf(catalog, side->options.select, warnings);
    KeepSubtreeOrValues(side->tensors, side->options.select, side->values, catalog.path);
  }
  // A framework may share a name or two with transformers, such as that of the head.
  const auto fewer = static_cast<int64_t>(std::min(a.tensors.size(), b.tensors.size()));
  const bool may_recognise = options.a.rename.empty() && options.b.rename.empty() &&
                             2 * CountCommon(NamesUnder(a, ""), NamesUnder(b, "")) < fewer;
  bool is_export = LayOutSide(a, b, may_recognise, warnings);
  is_export = LayOutSide(b, a, may_recognise, warnings) || is_export;
  if (!options.merge_lora.empty()) {
    if (a.source.unsupported()) throw Error(*a.source.quantization.problem);
    a.tensors = MergeAdapter(std::move(a.tensors), a.source, io::Locate(options.merge_lora),
                             options.job, warnings);
  }
  for (ComparedSide* side : {&a, &b}) {
    const model::Renamer renamer(side->options.rename);
    if (renamer.empty()) continue;
    std::vector<std::string> paths;
    paths.reserve(side->values.size());
    for (SavedValue& saved : side->values)
      paths.push_back(std::exchange(saved.path, renamer.Apply(saved.path)));
    renamer.Apply(side->tensors, std::move(paths), side->source.catalog.path);
  }
  if (is_export || a.options.select != b.options.select) UnwrapSides(a, b, warnings);
  SplitExpertsLike(a, b, warnings);
  SplitExpertsLike(b, a, warnings);
  FilterSides(a, b, options);
  if (CountCommon(NamesOf(a.tensors), NamesOf(b.tensors)) == 0) {
    SuggestSubtree(a, b, warnings);
    SuggestSubtree(b, a, warnings);
  }
  for (ComparedSide* side : {&a, &b})
    std::ranges::sort(side->tensors, NaturalLess, &LogicalTensor::name);
  return {std::move(a), std::move(b)};
}

}  // namespace tensorhaul::api
