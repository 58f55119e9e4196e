#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "io/local/syscalls.h"

namespace tensorhaul::io {

// A range of a file, mapped from the page cache. Touching a mapping beyond the end of its file
// raises SIGBUS, so this holds a read lease: whoever would write to the file or truncate it waits
// until the window is gone. Keep it for milliseconds only.
class MappedRange {
 public:
  // Null unless it is safe, and faster than pread: the file must be ours, not open for writing,
  // and cached in huge pages. What else goes wrong is left for a read to report.
  static std::unique_ptr<MappedRange> Open(int fd, int64_t offset, int64_t length);

  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;
  ~MappedRange();

  // The byte at the offset that was asked for.
  const std::byte* data() const { return data_; }

  // Whether someone waits for the lease, or has waited so long that the kernel took it away.
  bool IsWantedBack() const;

 private:
  MappedRange() = default;
  bool Lease(int fd);
  bool Map(int64_t offset, int64_t length);

  Descriptor leased_;
  std::span<std::byte> mapping_;
  const std::byte* data_ = nullptr;
};

}  // namespace tensorhaul::io
