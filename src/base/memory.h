#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "tensorhaul/tensor.h"

namespace tensorhaul {

inline constexpr int64_t kHugePage = int64_t{2} << 20;

// Asks for huge pages behind memory that nobody has touched yet: page faults otherwise cost more
// than the read. Only a hint.
void AdviseHugePages(void* data, int64_t bytes);

// Reusable working memory, aligned to a cache line.
class Scratch {
 public:
  // At least `bytes` long. Earlier contents and pointers are lost if it has to grow.
  std::byte* Get(int64_t bytes);

 private:
  std::optional<Tensor> buffer_;
  int64_t capacity_ = 0;
};

// Keeps buffers for any thread to use again. Left to the allocator, the freed buffers of many
// threads would double the memory.
class ScratchPool {
 public:
  Scratch Take();
  // It never throws, and frees a buffer that it cannot keep.
  void GiveBack(Scratch buffer) noexcept;

 private:
  std::mutex mutex_;
  std::vector<Scratch> idle_;
};

}  // namespace tensorhaul
