#pragma once

#include "formats/dcp/metadata_writer.h"
#include "formats/torch/writer.h"
#include "io/store.h"

namespace tensorhaul::formats::dcp {

// Lays out one rank's data files. A new one starts where one would grow past `max_file_size`.
class DataFiles {
 public:
  // `specs` and `index` must outlive this. The files are numbered from `first_file` on.
  DataFiles(int64_t rank, int64_t first_file, int64_t max_file_size,
            std::span<const TensorSpec> specs, const torch::SpecIndex& index)
      : rank_(rank),
        first_file_(first_file),
        max_file_size_(max_file_size),
        specs_(specs),
        index_(index) {}

  // Adds a chunk, which is a tensor's name, or else a bytes item. Tied tensors share a place.
  Place Add(const Value& item);
  // Gives at least one file, and may be called once. A training run's files are seldom read.
  Layout Finish(bool is_of_a_run);

 private:
  Place Next() const { return {rank_, first_file_ + std::ssize(layout_), file_.size()}; }
  void FinishFile();

  int64_t rank_;
  int64_t first_file_;
  int64_t max_file_size_;
  std::span<const TensorSpec> specs_;
  const torch::SpecIndex& index_;
  std::unordered_map<size_t, Place> written_;  // By spec.
  zip::FileWriter file_;
  Layout layout_;
};

// In a bucket, new files lie beside the old ones until the metadata is replaced, so they need
// numbers of their own.
int64_t FirstFileNumber(const io::Location& folder);

// A DCP folder of `tree`, as one rank writes it. Each tensor is one chunk.
Layout LayOutFolder(const Value& tree, std::span<const TensorSpec> specs,
                    const torch::SpecIndex& index,
                    const std::map<std::string, std::string>& metadata, int64_t first_file,
                    int64_t max_file_size, std::vector<std::string>& warnings);

}  // namespace tensorhaul::formats::dcp
