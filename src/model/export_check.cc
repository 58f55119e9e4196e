#include "model/export_check.h"

#include <algorithm>

#include "base/fail.h"
#include "model/config_check.h"
#include "model/reference_check.h"
#include "model/run_parts.h"
#include "model/wrappers.h"

namespace tensorhaul::model {
namespace {

bool IsPlaceholder(const ListedTensor& tensor) {
  return tensor.shape == Dims{0} &&
         (EndsInComponents(tensor.name, "weight") || tensor.name.ends_with("_proj"));
}

bool IsAdapter(const ListedTensor& tensor) { return IsPeftTensor(tensor.name); }

// A model with code of its own may have been published with adapters, as Phi-4-multimodal was.
bool HasOwnAdapters(const Listing& tensors, const Json& config, const Listing& reference) {
  if (!reference.empty()) return std::ranges::any_of(reference, IsAdapter);
  return config["auto_map"].is_object() &&
         std::ranges::any_of(tensors, [](const ListedTensor& tensor) {
           return AdaptedModule(tensor.name).has_value();
         });
}

// mlx-lm stacks the experts under a name of its own, and puts a convolution's channels last.
bool HasMlxLayout(const ListedTensor& tensor) {
  return tensor.name.find(".switch_mlp.") != std::string::npos ||
         (tensor.shape.size() > 2 && tensor.name.find("conv") != std::string::npos);
}

bool IsOptimizerState(const ListedTensor& tensor) { return IsMoment(tensor.name); }

std::vector<std::string> NamesOf(const Listing& tensors, bool (*is_wanted)(const ListedTensor&)) {
  std::vector<std::string> names;
  for (const ListedTensor& tensor : tensors) {
    if (is_wanted(tensor)) names.push_back(tensor.name);
  }
  return names;
}

}  // namespace

Findings FindPlaceholders(const Listing& tensors) {
  const std::vector<std::string> names = NamesOf(tensors, IsPlaceholder);
  if (names.empty()) return {};
  return {
      fmt::format("these weights are empty, as DeepSpeed's ZeRO-3 leaves those that were not "
                  "gathered; the folder of the run's step has their values: {}",
                  QuotedList(names, 4))};
}

Findings FindMlxLayouts(const Listing& tensors) {
  const std::vector<std::string> names = NamesOf(tensors, HasMlxLayout);
  if (names.empty()) return {};
  return {
      "these tensors keep mlx-lm's own names or layouts, so mlx-lm can load it but "
      "transformers cannot: " +
      QuotedList(names, 4)};
}

Findings CheckExport(Export tensors, const Json& config, const Listing& reference) {
  Findings findings;
  if (const auto names = NamesOf(tensors.written, IsAdapter);
      !names.empty() && !HasOwnAdapters(tensors.written, config, reference)) {
    findings.push_back(
        fmt::format("it holds a PEFT adapter that is not merged, so what was trained does not load "
                    "with the model; add --merge-lora (merge_lora= in Python): {}",
                    QuotedList(names, 4)));
    std::erase_if(tensors.written, IsAdapter);
  }
  if (const auto names = NamesOf(tensors.written, IsOptimizerState); !names.empty()) {
    findings.push_back(
        fmt::format("it holds an optimizer's state, such as {}; --select (select= in Python) keeps "
                    "only the model",
                    Quoted(names[0])));
    std::erase_if(tensors.written, IsOptimizerState);
  }
  // Every shape would be reported again.
  if (std::ranges::any_of(tensors.written, IsPlaceholder)) return findings;
  Findings more = reference.empty() ? Findings() : CompareWithReference(tensors, config, reference);
  // Where names are matched loosely, a surplus layer shows only against the config.
  if (more.empty() && (reference.empty() || CompareWithConfig({reference}, config).empty())) {
    more = CompareWithConfig(tensors, config);
  }
  findings.insert(findings.end(), more.begin(), more.end());
  return findings;
}

}  // namespace tensorhaul::model
