#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/memory.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {

// Writes whole pages of a file past the page cache, whose new pages cost as much CPU time as all
// the rest of a save. Any number of threads may use it at once.
class DirectWriter {
 public:
  static constexpr int64_t kPage = 4096;

  // Null unless the file is on a local disk that allows it. A network would be waited for.
  static std::unique_ptr<DirectWriter> Open(int fd);
  explicit DirectWriter(Descriptor file) : file_(std::move(file)) {}

  // The offset and the size are multiples of kPage. Returns 0 or the errno.
  int Write(int64_t offset, std::span<const std::byte> bytes);

 private:
  Descriptor file_;
  ScratchPool buffers_;  // The disk takes only aligned memory, so the bytes pass through these.
};

}  // namespace tensorhaul::io
