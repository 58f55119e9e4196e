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
  // The receiver would rather dequantize it itself, where that is one product for each element.
  bool may_stay_encoded = false;
  std::optional<Dims> destination_shape{};  // If given, the selection must have it.
};

struct BatchOptions {
  int64_t batch_bytes = 0;  // The most that a batch holds; 16 or more.
  int64_t small_bytes = 0;  // Pieces below this size share a batch.
};

// Reads tensors through buffers of a fixed size, for destinations that the library cannot write
// to, such as a GPU or another process. What several receivers want is read once.
class BatchReader {
 public:
  static constexpr int64_t kAlignment = 16;

  // How a piece is made from the codes at its offset. With its dimensions put in `order`, it is a
  // grid of blocks of shape `block`. Its codes and their scales are row-major in that order, and a
  // value is a code times its block's scale, in float32. Each NaN must become the positive one.
  struct Encoded {
    Dims order{};
    Dims block{};
    DType codes_dtype = DType::kU8;
    // If there are any, each byte has two codes, the low nibble first, which stand for these.
    std::vector<float> nibble_values{};
    DType scales_dtype = DType::kF32;
    int64_t scales_offset = 0;
  };

  // A box of what a request selects. Unless it is encoded, its elements follow one another in
  // row-major order both there and in the batch.
  struct Piece {
    size_t request = 0;  // The first of those that are equal but for their receiver.
    // Both are empty if the piece is all that the request selects.
    Dims origin{};
    Dims shape{};
    int64_t offset = 0;  // In the batch; a multiple of kAlignment.
    std::optional<Encoded> encoded{};
  };

  // One large piece, or many small ones.
  struct Batch {
    std::vector<int64_t> receivers{};  // Ascending. Each wants every piece.
    std::vector<Piece> pieces{};
    int64_t bytes = 0;
  };

  // Where a batch is to be put.
  struct Buffer {
    size_t batch = 0;
    std::span<std::byte> memory{};
  };

  // Checks the requests, and divides them into batches. Requests are equal if their tensors' names
  // and shapes are, and all else but their receivers.
  BatchReader(std::span<const BatchRequest> requests, const BatchOptions& options,
              const JobOptions& job = {});
  BatchReader(BatchReader&&) noexcept;
  BatchReader& operator=(BatchReader&&) noexcept;
  ~BatchReader();

  const std::vector<Batch>& batches() const;
  // For each request, the one that its pieces name.
  const std::vector<size_t>& first_equal() const;

  // Starts one job that fills the buffers in order, on other threads. It writes to none that is
  // more than `lead` beyond the last that Next was asked for, so they may take turns in a ring.
  void Start(std::span<const Buffer> buffers, size_t lead, const JobOptions& job = {});
  // Returns once the next buffer is full.
  void Next();
  // Once this returns, nothing writes to the buffers.
  void Stop();

  // Call it once each batch has been read. Throws if a checksum fails or a file has changed.
  void Finish(const JobOptions& job = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorhaul::internal
