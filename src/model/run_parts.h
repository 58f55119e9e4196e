#pragma once

#include <string_view>

namespace tensorhaul::model {

// What a tensor of a run's checkpoint belongs to.
enum class RunPart {
  kModel,
  kOptimizer,
  kTrainer,  // An average of the weights, or the state of an RNG, a data loader or the like.
};

// Judges by the customary names.
RunPart PartOfRun(std::string_view name);

// Whether the name is that of one of an optimizer's moments.
bool IsMoment(std::string_view name);

}  // namespace tensorhaul::model
