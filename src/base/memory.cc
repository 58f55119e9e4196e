#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

#include "base/dims.h"
#include "base/fail.h"

namespace tensorhaul {
namespace {

constexpr std::align_val_t kCacheLine{64};

void FreeAligned(std::byte* data) { ::operator delete[](data, kCacheLine); }

}  // namespace

void AdviseHugePages(void* data, int64_t bytes) {
  if (bytes < kHugePage) return;
  // Rounding outwards lets the kernel merge neighbouring mappings, so that a huge page can span
  // the end of one tensor and the start of the next.
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t before = reinterpret_cast<uintptr_t>(data) % page;
  madvise(static_cast<std::byte*>(data) - before, before + bytes, MADV_HUGEPAGE);
}

Tensor::Tensor(DType dtype, Dims shape)
    : dtype_(dtype), shape_(std::move(shape)), data_(nullptr, FreeAligned) {
  const auto bytes = CheckedByteCount(shape_, ElementSize(dtype));
  if (!bytes) Fail(ErrorKind::kInvalidArgument, "", "{} is not a valid shape", FormatDims(shape_));
  data_.reset(static_cast<std::byte*>(::operator new[](*bytes, kCacheLine)));
  AdviseHugePages(data_.get(), *bytes);
}

int64_t Tensor::size_bytes() const { return ElementCount(shape_) * ElementSize(dtype_); }

std::byte* Scratch::Get(int64_t bytes) {
  if (!buffer_ || bytes > capacity_) {
    buffer_.emplace(DType::kU8, Dims{bytes});
    capacity_ = bytes;
  }
  return static_cast<std::byte*>(buffer_->data());
}

Scratch ScratchPool::Take() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return {};
  Scratch buffer = std::move(idle_.back());
  idle_.pop_back();
  return buffer;
}

void ScratchPool::GiveBack(Scratch buffer) noexcept {
  const std::scoped_lock lock(mutex_);
  try {
    idle_.push_back(std::move(buffer));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace tensorhaul
