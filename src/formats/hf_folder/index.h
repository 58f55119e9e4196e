#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "io/store.h"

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

Index ReadIndex(const io::Location& path);

// Throws if a file that starts with `head` only stands in for the real one.
void RefuseLfsPointer(std::string_view head, const io::Location& path);

// A config or an index.
Json ReadJsonFile(const io::Location& path);

}  // namespace tensorhaul::formats::hf_folder
