#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"

// Resuming a training run. Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// Opens a checkpoint as stored. Ranks that together read all of a tensor check all its checksums,
// also where each reads only a part of a chunk.
Checkpoint OpenToRestore(const std::filesystem::path& path, const JobOptions& job);

// For each key that the format had to turn into a string, by its dotted path: the type that it had.
const std::map<std::string, std::string>& KeyTypesOf(const Checkpoint& checkpoint);
// Likewise "ndarray" for each NumPy array, and "DTensor" for each that one rank held whole.
const std::map<std::string, std::string>& TensorTypesOf(const Checkpoint& checkpoint);

// Whether the files hold a tensor in several chunks.
bool IsSharded(const Checkpoint& checkpoint, std::string_view name);

// A run's folder holds a folder "step-N" for each step.
struct Step {
  int64_t number;
  std::filesystem::path path;
  // It lies in a bucket, is newer than all whole steps, and lacks its metadata. A step shows so
  // while it is written, and after its writer is killed.
  bool is_uncommitted = false;
};

std::filesystem::path StepPath(const std::filesystem::path& folder, int64_t number);

// The newest comes first. A folder that does not exist yet has none.
std::vector<Step> ListSteps(const std::filesystem::path& folder);

// Call it once step `committed` is published. Of the steps up to that one, it keeps the `keep`
// newest that are finished and not known to be `damaged`, and removes all that are older.
void RemoveOldSteps(const std::filesystem::path& folder, int64_t committed, int64_t keep,
                    const Dims& damaged);

}  // namespace tensorhaul::internal
