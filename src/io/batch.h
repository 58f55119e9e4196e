#pragma once

#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "base/memory.h"
#include "io/ranges.h"

namespace tensorhaul::io {

struct BatchOptions {
  // The most that it may hold in buffers of its own.
  int64_t buffer_bytes = int64_t{8} << 20;
  // The most that it may map at once, which counts as resident memory.
  int64_t mapping_bytes = 0;
  // The job reads most of its files, so that what lies around a range is wanted too.
  bool reads_around = true;
  // The ranges are so small that even a local file's are best read together.
  bool buffers_all = false;
  int64_t most_gap_bytes = INT64_MAX;  // A request reads through no larger gap.
};

// All the bytes that one task reads, fetched in the way that suits each source. Those of a source
// with latency come in few requests, into buffers. Those of a local file are brought into the page
// cache, and then mapped or read as they are needed. Only one thread at a time may use a batch.
class Batch {
 public:
  // Lists nothing, so that each read goes to its source.
  Batch() = default;
  // `memory` is an earlier batch's, to be used again.
  Batch(RangeList wanted, const BatchOptions& options, Scratch memory = {});
  Scratch TakeMemory() && { return std::move(buffer_memory_); }

  // Whether fetching would wait for a disk or a network.
  bool IsCold() const;
  // Does that waiting now. What is wrong with a range is thrown when that is asked for.
  void Fetch();

  // Where these bytes lie as long as the batch lives, or null.
  const std::byte* Find(const Range& range);
  // The same, but this may move the batch's one window, so the result holds until its next call.
  const std::byte* FindInWindow(const Range& range);
  // Copies bytes from the batch, or else reads them from their source.
  void Read(const Source& source, int64_t offset, std::span<std::byte> out);

 private:
  struct Buffer {
    Range range;
    std::byte* data;
    std::exception_ptr failure{};
  };

  void FillBuffers();
  bool EndOfRegionsIsCold() const;
  void MoveWindow(const Range& range);

  BatchOptions options_{};
  std::vector<Range> regions_;   // Of local files.
  std::vector<Range> requests_;  // After FillBuffers, only those that found no room.
  bool is_filled_ = false;
  std::vector<Buffer> buffers_;  // By source and offset.
  Scratch buffer_memory_;

  // The window shows part of a long region, by mapping it, or of a long request, by reading it.
  Range window_{};
  const std::byte* window_data_ = nullptr;  // Null if `window_` could not be mapped.
  std::unique_ptr<MappedRange> mapped_;
  Scratch window_memory_;
};

}  // namespace tensorhaul::io
