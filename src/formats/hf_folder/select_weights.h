#pragma once

#include <string>
#include <vector>

#include "io/store.h"
#include "tensorhaul/source_options.h"

namespace tensorhaul::formats::hf_folder {

// The files of a folder that are its checkpoint.
struct Choice {
  std::string index;                // If not empty, it names the files.
  std::vector<std::string> files;   // Otherwise, these are all of it.
  std::vector<std::string> others;  // What else `weights` could pick, for messages.
};

// Nothing for a folder that this user may not list.
std::vector<std::string> ListIfAllowed(const io::Location& folder);

// Follows the loaders' precedence, and throws kAmbiguous where that would be a guess.
// `entries` are the folder's names, and `preferred` is the file that its config names, if any.
Choice Choose(const io::Location& folder, const std::vector<std::string>& entries,
              const SourceOptions& options, const std::string& preferred);

}  // namespace tensorhaul::formats::hf_folder
