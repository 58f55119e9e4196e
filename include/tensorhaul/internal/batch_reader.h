#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensorhaul/job.h"
#include "tensorhaul/views.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

struct BatchRequest {
  View tensor;
  DType dtype = DType::kU8;
  std::optional<Selection> selection{};  // The whole tensor if absent.
  // Who wants it: a rank, a device, or any other number of the caller's.
  int64_t receiver = 0;
};

// Reads tensors through buffers of a fixed size, for destinations that the library cannot write
// to, such as a GPU or another process. What several receivers want is read once.
class BatchReader {
 public:
  // A box of what a request selects, whose elements follow one another in row-major order both
  // there and in the batch.
  struct Piece {
    size_t request = 0;  // The first of those that are equal but for their receiver.
    Dims origin{};
    Dims shape{};
    int64_t offset = 0;  // In the batch; a multiple of 16.
  };

  // One large piece, or many small ones.
  struct Batch {
    std::vector<int64_t> receivers{};  // Ascending. Each wants every piece.
    std::vector<Piece> pieces{};
    int64_t bytes = 0;
  };

  // Checks the requests, and divides them into batches of at most `batch_bytes` (16 or more).
  // Requests are equal if their tensors' names, shapes, dtypes and selections are.
  BatchReader(std::span<const BatchRequest> requests, int64_t batch_bytes,
              const JobOptions& job = {});
  BatchReader(BatchReader&&) noexcept;
  BatchReader& operator=(BatchReader&&) noexcept;
  ~BatchReader();

  const std::vector<Batch>& batches() const;
  // For each request, the one that its pieces name.
  const std::vector<size_t>& first_equal() const;

  // Fills the start of `buffer` with a batch. Not for several threads at once.
  void Read(size_t batch, std::span<std::byte> buffer, const JobOptions& job = {});
  // Call it once each batch has been read. Throws if a checksum fails or a file has changed.
  void Finish(const JobOptions& job = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorhaul::internal
