#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/store.h"

// What trainers leave in a run's folders, besides the model or around it.
namespace tensorhaul::formats::hf_folder {

// Whether a file or folder of this name holds the state of an optimizer, a scheduler or an RNG.
bool IsTrainingState(std::string_view name);

// Whether a file of this name only leads to a run's steps, and so has no place beside a model.
bool IsMarkOfRun(std::string_view name);

// For a file that by its name holds only a part of a model: what to do about that. Else nothing.
// `siblings` are the names that it was found among.
std::optional<std::string_view> AdviceOnPart(const std::string& name,
                                             const std::vector<std::string>& siblings);

// Where the model of a run, or of one of its steps, lies.
struct InnerModel {
  std::string folder;     // Relative to the outer one.
  std::string subtree{};  // The key that the trainer saved the state dict under, if any.
};

// Nothing unless a trainer's own marks in `folder`, whose names are `entries`, show the way.
std::optional<InnerModel> FindInnerModel(const io::Location& folder,
                                         const std::vector<std::string>& entries);

}  // namespace tensorhaul::formats::hf_folder
