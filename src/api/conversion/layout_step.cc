#include "api/conversion/layout_step.h"

#include <algorithm>

#include "base/fail.h"
#include "model/layouts/built_in.h"

namespace tensorhaul::api {

void LayoutStep::Choose(std::span<const views::LogicalTensor> tensors,
                        const model::Renamer& renamer, const model::Listing& reference,
                        std::vector<std::string>& warnings) {
  const Catalog& catalog = source_.catalog;
  const std::string prefix = options_.select.empty() ? "" : options_.select + ".";
  std::vector<std::string> names;
  for (const views::LogicalTensor& tensor : tensors) {
    if (tensor.name.starts_with(prefix)) names.push_back(tensor.name.substr(prefix.size()));
  }
  // A model with code of its own may be published under such names.
  const bool base_has_them = std::ranges::any_of(reference, [](const model::ListedTensor& tensor) {
    return model::HasOtherRowOrder(tensor.name, {});
  });
  const bool recognises = !options_.config_from.empty() && model::IsModelConfig(catalog.config) &&
                          !base_has_them && !RenamesByHand(renamer, names);
  if (recognises || !options_.layout.empty())
    table_ = ChooseLayout(options_.layout, names, catalog, catalog.config);
  if (table_) return;
  WarnOfRowOrder(renamer, names, catalog, catalog.config, warnings);
  if (catalog.settings_path.ends_with("common.pt")) {
    warnings.emplace_back("Megatron's common.pt is not included; open it by itself");
  }
}

void LayoutStep::Apply(std::vector<views::LogicalTensor>& tensors,
                       std::vector<std::string>& warnings) {
  if (!table_) return;
  model::LaidOut result =
      LayOutModel(*table_, source_, source_.catalog.config, std::move(tensors), warnings);
  CheckNamesDiffer(result, source_.catalog.path);
  tensors = std::move(result.made);
  const std::vector<std::string> made = NamesOf(tensors);
  const std::unordered_set<std::string_view> taken(made.begin(), made.end());
  for (auto* rest : {&result.dropped, &result.dropped_if_zero, &result.unused}) {
    for (views::LogicalTensor& tensor : *rest) {
      if (taken.contains(tensor.name)) continue;
      (rest == &result.unused ? unused_ : dropped_).insert(tensor.name);
      tensors.push_back(std::move(tensor));
    }
  }
}

void LayoutStep::DropTheRest(std::vector<views::LogicalTensor>& tensors) const {
  if (!table_) return;
  std::erase_if(tensors,
                [&](const views::LogicalTensor& tensor) { return dropped_.contains(tensor.name); });
  std::vector<std::string> left = NamesOf(tensors);
  std::erase_if(left, [&](const std::string& name) { return !unused_.contains(name); });
  if (left.empty()) return;
  const std::string_view type = model::ModelType(source_.catalog.config);
  Fail(ErrorKind::kUnsupported, source_.catalog.path,
       "the layout {} has no place for {}{}; if they are no part of the model, drop them with "
       "--exclude (exclude= in Python)",
       Printable(table_->name), QuotedList(left),
       type.empty() ? "" : " in a model of type " + Quoted(type));
}

}  // namespace tensorhaul::api
