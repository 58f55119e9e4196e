#include "api/conversion/exported_model.h"

#include <algorithm>

#include "api/opened_checkpoint.h"
#include "api/output/replace_rules.h"
#include "base/fail.h"
#include "formats/hf_folder/names.h"
#include "io/store.h"
#include "model/export_check.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;

constexpr std::string_view kAdapterStem = "adapter_model";

model::Listing ListOf(std::span<const LogicalTensor> tensors) {
  model::Listing listing;
  listing.reserve(tensors.size());
  for (const LogicalTensor& tensor : tensors) {
    if (tensor.role == LogicalTensor::Role::kCompanion) continue;
    listing.push_back({tensor.name, tensor.declared_shape()});
  }
  return listing;
}

// Codes have other names and shapes than the weights that they stand for.
bool HoldsCodes(std::span<const LogicalTensor> tensors) {
  return std::ranges::count(tensors, LogicalTensor::Role::kCodes, &LogicalTensor::role) > 0;
}

// People often download only the config and the tokenizer, or have only pointers to the weights.
model::Listing ReadReference(const io::Location& folder) {
  const auto is_model = [](const std::string& name) {
    const auto weights = formats::hf_folder::ParseWeightsName(name);
    return weights && weights->is_standard() && weights->stem != kAdapterStem &&
           weights->stem != "consolidated";
  };
  if (std::ranges::none_of(folder.List(), is_model)) return {};
  try {
    const std::vector<LogicalTensor> tensors =
        OpenedCheckpoint::Open(folder, {}, {.threads = 1}).Dequantized();
    return HoldsCodes(tensors) ? model::Listing() : ListOf(tensors);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

std::vector<std::string> FindMisfits(std::span<const LogicalTensor> written,
                                     std::span<const LogicalTensor> dropped, const Json& config,
                                     const model::Listing& reference, bool from_mlx) {
  model::Listing listing = ListOf(written);
  model::Findings findings = model::FindPlaceholders(listing);
  if (!config.is_null()) {
    if (from_mlx) std::ranges::move(model::FindMlxLayouts(listing), std::back_inserter(findings));
    if (const model::Unwrapping left(listing, config, reference); !left.parts().empty()) {
      findings.push_back(
          "its names have parts that wrappers added, so transformers will not find "
          "them; save the model inside the wrappers: " +
          QuotedList(left.parts()));
    } else if (!HoldsCodes(written)) {
      std::ranges::move(
          model::CheckExport({std::move(listing), ListOf(dropped)}, config, reference),
          std::back_inserter(findings));
    }
  }
  return findings;
}

ExportedModel::ExportedModel(const Destination& target, const Json& config,
                             const io::Location& base, std::string_view stem)
    : path_(target.path().key()) {
  // An adapter's folder keeps PEFT's names, even with its base's config beside it.
  if (!target.is_folder() || target.format() != Format::kSafetensors ||
      (base.empty() &&
       (stem == kAdapterStem || (target.path() / "adapter_config.json").Exists()))) {
    return;
  }
  Json claimed = config.is_null() ? ConfigInFolder(target.path()) : config;
  if (base.empty() && !model::IsModelConfig(claimed)) return;
  config_ = std::move(claimed);
  if (!base.empty()) reference_ = ReadReference(base);
}

model::Unwrapping ExportedModel::Unwrap(std::span<LogicalTensor> written,
                                        std::span<LogicalTensor> dropped,
                                        std::vector<std::string>& warnings) const {
  if (config_.is_null()) return {};
  model::Unwrapping unwrapping(ListOf(written), config_, reference_);
  if (unwrapping.parts().empty()) return unwrapping;
  for (const auto& tensors : {written, dropped}) {
    for (LogicalTensor& tensor : tensors) tensor.name = unwrapping.Apply(std::move(tensor.name));
  }
  warnings.push_back(fmt::format("{}: took off the names what wrappers of the model had added: {}",
                                 Printable(path_), QuotedList(unwrapping.parts())));
  return unwrapping;
}

void ExportedModel::Check(std::span<const LogicalTensor> written,
                          std::span<const LogicalTensor> dropped,
                          std::vector<std::string>& warnings, bool from_mlx) const {
  for (const std::string& finding : FindMisfits(written, dropped, config_, reference_, from_mlx)) {
    warnings.push_back(
        fmt::format("{} may not be the model that was meant: {}", Printable(path_), finding));
  }
}

}  // namespace tensorhaul::api
