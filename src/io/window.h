#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "io/system.h"

namespace tensorhaul::io {

// A range of a file, mapped from the page cache. Touching a mapping beyond the end of its file
// raises SIGBUS, so this holds a read lease: whoever would write to the file or truncate it waits
// until the window is gone. Keep it for milliseconds only.
class Window {
 public:
  // Null unless it is safe, and faster than pread: the file must be ours, not open for writing,
  // and cached in huge pages. What else goes wrong is left for a read to report.
  static std::unique_ptr<Window> Open(int fd, int64_t offset, int64_t length);

  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // The byte at the offset that was asked for.
  const std::byte* data() const { return data_; }

  // Whether someone waits for the lease, or has waited so long that the kernel took it away.
  bool IsWantedBack() const;

 private:
  Window() = default;
  bool Lease(int fd);
  bool Map(int64_t offset, int64_t length);

  Descriptor leased_;
  std::span<std::byte> mapping_;
  const std::byte* data_ = nullptr;
};

}  // namespace tensorhaul::io
