#include "api/layouts.h"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "api/naming_path.h"
#include "base/fail.h"
#include "base/text.h"
#include "exec/scan.h"
#include "formats/hf_folder/index.h"
#include "model/layouts/built_in.h"
#include "model/layouts/settings_check.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;

std::string_view LastTwoComponents(std::string_view name) {
  return name.substr(name.substr(0, name.rfind('.')).rfind('.') + 1);
}

void WarnUnlessZero(const std::vector<LogicalTensor>& tensors, const OpenedCheckpoint& source,
                    std::vector<std::string>& warnings) {
  if (tensors.empty()) return;
  std::vector<exec::Readings> readings;
  readings.reserve(tensors.size());
  for (const LogicalTensor& tensor : tensors) readings.push_back({{&tensor, DType::kF32}});
  exec::IntegrityCheck integrity(source.options.verify);
  std::atomic<const LogicalTensor*> nonzero = nullptr;
  exec::Scan(readings, integrity, {.threads = 1}, [&](size_t i, auto runs) {
    if (std::ranges::any_of(runs[0], [](std::byte byte) { return byte != std::byte{0}; }))
      nonzero = &tensors[i];
  });
  if (nonzero == nullptr) return;
  warnings.push_back(fmt::format(
      "{}: {} is not zero, but transformers' model has no place for it, so that will choose other "
      "experts than the run did",
      Printable(source.catalog.path), Quoted(nonzero.load()->name)));
}

}  // namespace

void CheckNamesDiffer(const model::LaidOut& result, const std::string& path) {
  std::unordered_set<std::string_view> made;
  for (const views::LogicalTensor& tensor : result.made) made.insert(tensor.name);
  for (const views::LogicalTensor& tensor : result.unused) {
    if (made.contains(tensor.name))
      Fail(ErrorKind::kAmbiguous, path, "two tensors would be named {}", Quoted(tensor.name));
  }
}

std::vector<std::string> NamesOf(std::span<const LogicalTensor> tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const LogicalTensor& tensor : tensors) names.push_back(tensor.name);
  return names;
}

std::optional<model::LayoutTable> ChooseLayout(const std::string& layout,
                                               std::span<const std::string> names,
                                               const Catalog& catalog, const Json& config) {
  std::string name = Lowercase(layout);
  if (name == kNoLayout) return std::nullopt;
  if (name.ends_with(".json")) {
    return model::LayoutTable::FromJson(formats::hf_folder::ReadJsonFile(io::Locate(layout)),
                                        config, WithoutSecrets(layout));
  }
  if (!name.empty() && std::ranges::count(model::LayoutNames(), name) == 0) {
    Fail(ErrorKind::kInvalidArgument, "", "the layout is 'none', a .json file or one of {}, not {}",
         QuotedList(model::LayoutNames()), Quoted(layout));
  }
  if (name.empty()) name = model::RecogniseLayout(names, config, catalog.format == "dcp");
  if (name.empty()) return std::nullopt;
  if (name == "torchtitan") {
    name = model::RecogniseLayout(names, config, true) == "torchtitan-0.4" ? "torchtitan-0.4"
                                                                           : "torchtitan-0.2";
  }
  if (config.is_null()) {
    Fail(ErrorKind::kInvalidArgument, catalog.path,
         "the layout {} needs the model's config; name its folder with --config-from (config_from= "
         "in Python)",
         name);
  }
  return NamingPath(catalog.path,
                    [&] { return model::BuiltInTable(name, config, catalog.settings); });
}

bool RenamesByHand(const model::Renamer& renamer, std::span<const std::string> names) {
  return !renamer.empty() && std::ranges::any_of(names, [&](const std::string& name) {
    return model::HasOtherRowOrder(name, {}) && renamer.Apply(name) != name;
  });
}

void WarnOfRowOrder(const model::Renamer& renamer, std::span<const std::string> names,
                    const Catalog& catalog, const Json& config,
                    std::vector<std::string>& warnings) {
  if (renamer.empty()) return;
  for (const std::string& name : names) {
    const std::string renamed = renamer.Apply(name);
    if (LastTwoComponents(renamed) == LastTwoComponents(name)) continue;
    if (!model::HasOtherRowOrder(name, config) && !model::HasOtherRowOrder(renamed, config))
      continue;
    warnings.push_back(fmt::format(
        "{}: {} was only renamed, but its rows may be in another order than the new name implies; "
        "leave the renaming to a layout, which also permutes them: --config-from or --layout "
        "(layout= in Python)",
        Printable(catalog.path), Quoted(name)));
    return;
  }
}

model::LaidOut LayOutModel(const model::LayoutTable& table, const OpenedCheckpoint& source,
                           const Json& config, std::vector<LogicalTensor> tensors,
                           std::vector<std::string>& warnings) {
  const Catalog& catalog = source.catalog;
  // A user's own table may be for any model.
  if (std::ranges::count(model::LayoutNames(), table.name) > 0) {
    if (catalog.settings_failure) std::rethrow_exception(catalog.settings_failure);
    model::CheckSettings(catalog.settings, catalog.settings_path, config, warnings);
  }
  if (table.name == "megatron" && catalog.settings.is_null()) {
    warnings.push_back(
        fmt::format("{}: Megatron's arguments are not in a common.pt there, so it is assumed that "
                    "the run had neither rotary_interleaved nor layernorm_zero_centered_gamma",
                    Printable(catalog.path)));
  }
  model::LaidOut result = NamingPath(
      catalog.path, [&] { return model::ApplyLayout(table, config, std::move(tensors)); },
      fmt::format("in the layout {}, ", Printable(table.name)));
  WarnUnlessZero(result.dropped_if_zero, source, warnings);
  return result;
}

}  // namespace tensorhaul::api
