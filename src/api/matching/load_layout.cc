#include "api/matching/load_layout.h"

#include <algorithm>

#include "api/layouts.h"
#include "api/naming_path.h"
#include "base/fail.h"
#include "base/text.h"
#include "model/layouts/built_in.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;

bool IsFrameworksQueries(std::string_view name) {
  return name.ends_with(".wq.weight") || name.ends_with("qkv.weight");
}

bool AreTransformersNames(std::span<const std::string> names) {
  return std::ranges::any_of(
      names, [](const std::string& name) { return Contains(name, "self_attn.q_proj."); });
}

int64_t CountRuled(const model::LayoutTable& table, std::span<const std::string> names) {
  return std::ranges::count_if(
      names, [&](const std::string& name) { return model::RuleFor(table, name) != nullptr; });
}

model::LaidOut Backwards(const model::LayoutTable& table, const Catalog& catalog,
                         std::span<const LogicalTensor> tensors,
                         std::span<const internal::Parameter> parameters) {
  model::Listing wanted;
  for (const internal::Parameter& parameter : parameters)
    wanted.push_back({parameter.name, parameter.shape});
  return NamingPath(
      catalog.path,
      [&] { return model::ApplyLayoutBackwards(table, catalog.config, tensors, wanted); },
      fmt::format("in the layout {}, ", Printable(table.name)));
}

}  // namespace

bool MayNeedLayout(const internal::Naming& naming, std::span<const LogicalTensor> tensors,
                   std::span<const internal::Parameter> parameters) {
  if (!naming.layout.empty()) return naming.layout != kNoLayout;
  return std::ranges::any_of(tensors, IsFrameworksQueries, &LogicalTensor::name) !=
         std::ranges::any_of(parameters, IsFrameworksQueries, &internal::Parameter::name);
}

bool LayOutForLoad(std::vector<LogicalTensor>& tensors, const OpenedCheckpoint& source,
                   const internal::Naming& naming, std::span<const internal::Parameter> parameters,
                   std::vector<std::string>& warnings) {
  const Catalog& catalog = source.catalog;
  const model::Renamer renamer(naming.rename);
  const std::vector<std::string> names = NamesOf(tensors);
  std::vector<std::string> wanted;
  for (const internal::Parameter& parameter : parameters) wanted.push_back(parameter.name);
  const Json config =
      naming.config.empty() ? catalog.config : Json::Parse(naming.config, "the model's config");
  std::optional<model::LayoutTable> table;
  bool is_forwards = AreTransformersNames(wanted);
  const bool is_by_hand = is_forwards ? RenamesByHand(renamer, names) : !renamer.empty();
  if (!naming.layout.empty() ||
      (!is_by_hand && model::IsModelConfig(config) && is_forwards != AreTransformersNames(names))) {
    table = ChooseLayout(naming.layout, is_forwards ? names : wanted, catalog, config);
  }
  if (!table) {
    WarnOfRowOrder(renamer, names, catalog, config, warnings);
    return false;
  }
  if (!naming.layout.empty()) is_forwards = CountRuled(*table, names) >= CountRuled(*table, wanted);
  model::LaidOut result = is_forwards
                              ? LayOutModel(*table, source, config, std::move(tensors), warnings)
                              : Backwards(*table, catalog, tensors, parameters);
  if (is_forwards && !result.unused.empty()) {
    warnings.push_back(fmt::format(
        "{}: the layout {} has no place for {}, so this may not be the model that was trained",
        Printable(catalog.path), Printable(table->name), QuotedList(NamesOf(result.unused))));
  }
  tensors = std::move(result.made);
  std::ranges::move(result.unused, std::back_inserter(tensors));
  return true;
}

}  // namespace tensorhaul::api
