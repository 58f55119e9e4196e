#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "tensorhaul/export.h"
#include "tensorhaul/job.h"
#include "tensorhaul/tensor.h"

// A block file is a torch.save of one tensor, whose rows (indices of its first dimension) are
// samples. These classes write and read one that is larger than memory.
namespace tensorhaul {

// Writes a block file batch by batch. It is for one thread at a time.
class TENSORHAUL_API ActivationWriter {
 public:
  // Creates missing folders. `path` itself is untouched until Commit.
  explicit ActivationWriter(const std::filesystem::path& path, const JobOptions& job = {});
  ActivationWriter(ActivationWriter&&) noexcept;
  ActivationWriter& operator=(ActivationWriter&&) noexcept;
  // Discards what was not committed.
  ~ActivationWriter();

  // Writes the batch's rows, and keeps no reference to it. A batch whose dtype or trailing shape
  // differs from the first one's is refused, and the writer goes on. Any other failure discards it.
  void Append(const ConstTensorView& batch);

  int64_t rows() const { return shape_.empty() ? 0 : shape_[0]; }

  // Syncs the file, and replaces `path` with it atomically. There must have been a batch.
  void Commit();
  // Removes the unfinished file. Does nothing after Commit.
  void Discard();

 private:
  struct Output;
  void CheckOpen() const;

  std::filesystem::path path_;
  JobOptions job_;
  DType dtype_ = DType::kU8;
  Dims shape_;
  std::unique_ptr<Output> output_;
};

struct BatchOptions {
  // Rows in each batch; the last may have fewer.
  int64_t batch_size = 1;
  // The rows to read, in this order; they may repeat, and negative ones count from the end.
  // All rows if absent.
  std::optional<std::vector<int64_t>> indices{};
  // Read the next batch in the background while the caller works on this one.
  bool read_ahead = true;
  // As in JobOptions.
  int threads = 0;
};

class ActivationBatches;

// An open block file, whoever wrote it. Copies share it, and any number of threads may use it.
class TENSORHAUL_API ActivationReader {
 public:
  explicit ActivationReader(const std::filesystem::path& path);

  DType dtype() const;
  const Dims& shape() const;

  // Starts one pass, after checking the options. It may outlive the reader.
  ActivationBatches Batches(BatchOptions options) const;

 private:
  friend class ActivationBatches;
  struct File;
  std::shared_ptr<const File> file_;
};

// One pass over a block file. It is for one thread at a time, in the process that started it.
class TENSORHAUL_API ActivationBatches {
 public:
  ActivationBatches(ActivationBatches&&) noexcept;
  ActivationBatches& operator=(ActivationBatches&&) noexcept;
  ~ActivationBatches();

  // The next batch, or nothing after the last. A pass that takes each row once checks the file's
  // checksum before it gives its last batch. After a failure, each call fails in the same way.
  std::optional<Tensor> Next();

 private:
  friend class ActivationReader;
  class Pass;
  explicit ActivationBatches(std::unique_ptr<Pass> pass);

  std::unique_ptr<Pass> pass_;
};

}  // namespace tensorhaul
