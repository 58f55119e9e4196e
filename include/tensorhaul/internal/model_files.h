#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>

#include "tensorhaul/save.h"
#include "tensorhaul/views.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// What a model says that its Hugging Face folder holds besides the weights.
struct ModelFiles {
  // By name, such as "config.json". They take the places of those of `config_from`.
  std::map<std::string, std::string> texts{};
  std::string stem = "model";  // Of the weight files.
};

// Whether an output of this name and format is a Hugging Face folder.
bool IsModelFolder(const std::filesystem::path& destination, Format format);

// Save, for a tree that names views, and a model that may have such files. Views of files are
// streamed, within the job's memory budget.
WriteResult SaveModel(const Value& tree, std::span<const std::pair<std::string, View>> views,
                      const std::filesystem::path& destination, const SaveOptions& options,
                      const ModelFiles& model);

}  // namespace tensorhaul::internal
