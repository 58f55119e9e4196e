#pragma once

#include <string>
#include <vector>

#include "catalog/file_layout.h"

namespace tensorhaul::formats::zip {

// A record to be stored: one tensor's bytes, or `text`.
struct NewRecord {
  static constexpr size_t kNoTensor = SIZE_MAX;

  std::string name;
  std::string text{};
  size_t tensor = kNoTensor;  // An index into the specs.
  int64_t tensor_bytes = 0;
};

// Lays out a file of one or more archives, end to end. Records are stored, with checksums, and
// their contents start at multiples of 64 bytes from their archive's start.
class FileWriter {
 public:
  void AddArchive(std::vector<NewRecord> records);
  int64_t size() const { return file_.size; }

  // The writer may not be used afterwards.
  FileLayout Finish(std::string name);

 private:
  FileLayout file_{};
  std::vector<std::vector<NewRecord>> archives_;
};

}  // namespace tensorhaul::formats::zip
