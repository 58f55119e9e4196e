#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/json.h"

namespace tensorhaul::formats::hf_folder {

// Which file holds which tensor.
struct Index {
  struct Entry {
    std::string tensor;
    size_t file;
  };

  std::vector<std::string> files;  // Each once, and none leads out of the index's folder.
  std::vector<Entry> entries;
  Json metadata;  // Without the totals, which a writer counts anew. Null if nothing else is there.
};

Index ReadIndex(const std::filesystem::path& path);

// Throws if a file that starts with `head` only stands in for the real one.
void RefuseLfsPointer(std::string_view head, const std::filesystem::path& path);

// A config or an index.
Json ReadJsonFile(const std::filesystem::path& path);

}  // namespace tensorhaul::formats::hf_folder
