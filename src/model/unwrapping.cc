#include "model/unwrapping.h"

#include <algorithm>
#include <unordered_set>

#include "model/wrappers.h"

namespace tensorhaul::model {
namespace {

bool AnyHas(const Listing& tensors, std::string_view part) {
  return std::ranges::any_of(tensors, [&](const ListedTensor& tensor) {
    return tensor.name.find(part) != std::string::npos &&
           WithoutPart(tensor.name, part) != tensor.name;
  });
}

enum class Share { kNone, kSome, kAll };

// A wrapper may keep a value of its own beside the model, as AveragedModel does n_averaged.
Share ShareWith(std::string_view prefix, const Listing& tensors, const Unwrapping& so_far) {
  bool with = false;
  bool without = false;
  for (const ListedTensor& tensor : tensors) {
    if (tensor.name.find('.') == std::string::npos) continue;
    (so_far.Apply(tensor.name).starts_with(prefix) ? with : without) = true;
  }
  if (!with) return Share::kNone;
  return without ? Share::kSome : Share::kAll;
}

}  // namespace

Unwrapping::Unwrapping(const Listing& tensors, const Json& config, const Listing& reference) {
  const auto take_out = [&](std::string_view part) {
    if (!AnyHas(tensors, part) || AnyHas(reference, part)) return;
    inserted_.push_back(part);
    parts_.emplace_back(part);
  };
  std::ranges::for_each(kInsertedParts, take_out);
  const bool names_are_known = !reference.empty() || FixedNamesOf(config);
  const Share needed = names_are_known ? Share::kSome : Share::kAll;
  const auto wraps = [&](std::string_view prefix) {
    return ShareWith(prefix, tensors, *this) >= needed &&
           ShareWith(prefix, reference, {}) == Share::kNone;
  };
  // Each prefix may occur twice, which bounds the work for a name of any length.
  for (size_t round = 0; round < 2 * kWrapperPrefixes.size(); ++round) {
    const auto* const prefix = std::ranges::find_if(kWrapperPrefixes, wraps);
    if (prefix == kWrapperPrefixes.end()) break;
    prefix_ += *prefix;
  }
  if (!prefix_.empty()) parts_.insert(parts_.begin(), prefix_);
  // Some models' own code wraps layers so, and looks for these names.
  if (names_are_known || prefix_.find("base_model.") != std::string::npos) take_out(kAdaptedLayer);
  if (parts_.empty()) return;
  std::unordered_set<std::string> names;
  for (const ListedTensor& tensor : tensors) names.insert(Apply(tensor.name));
  if (names.size() < tensors.size()) *this = {};
}

std::string Unwrapping::Apply(std::string name) const {
  for (const std::string_view part : inserted_) name = WithoutPart(std::move(name), part);
  if (name.starts_with(prefix_)) name.erase(0, prefix_.size());
  return name;
}

}  // namespace tensorhaul::model
