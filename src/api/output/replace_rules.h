#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "base/json.h"
#include "io/store.h"

// What becomes of the contents of a folder when an output replaces its checkpoint.
namespace tensorhaul::api {

bool HoldsCheckpoint(const io::Location& folder);

// Of the files of one model: its index, or else its weights.
std::string FileThatLoadersTake(const std::vector<std::string>& names);

// Null if the folder has no config.json, or a broken one.
Json ConfigInFolder(const io::Location& folder);

// What an output with no config of its own takes over from the folder that it replaces.
struct Inheritance {
  std::string stem;
  // The folder's config, less a quantization that the output does not have; null if it can stay.
  Json config{};

  // `own_stem` counts if the folder has no weights.
  static Inheritance Of(const io::Location& folder, const std::string& own_stem, bool is_quantized);
};

// The folder's entries that must go when the entries named `arriving` come: its checkpoint, and
// whatever a loader would prefer to the new one. Other weights stay, with a warning. So do a
// tokenizer and settings that an output which `brings_config` of its own does not replace.
std::unordered_set<std::string> OutdatedEntries(const io::Location& folder,
                                                const std::vector<std::string>& arriving,
                                                bool brings_config,
                                                std::vector<std::string>& warnings);

}  // namespace tensorhaul::api
