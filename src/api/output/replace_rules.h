#pragma once

#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "api/output/destination.h"
#include "io/store.h"

// What becomes of the contents of a folder when an output replaces its checkpoint.
namespace tensorhaul::api {

bool HoldsCheckpoint(const io::Location& folder);

// Null if the folder has no config.json, or a broken one.
Json ConfigInFolder(const io::Location& folder);

// An output with no config of its own takes over the folder's file names and config, less any
// quantization that its tensors do not have.
void InheritFromFolder(const io::Location& folder, std::span<const TensorSpec> specs,
                       OutputSpec& output);

// The folder's entries that must go when the entries named `arriving` come: its checkpoint, and
// whatever a loader would prefer to the new one. Other weights stay, with a warning. So do a
// tokenizer and settings that an output which `brings_config` of its own does not replace.
std::unordered_set<std::string> OutdatedEntries(const io::Location& folder,
                                                const std::vector<std::string>& arriving,
                                                bool brings_config,
                                                std::vector<std::string>& warnings);

}  // namespace tensorhaul::api
