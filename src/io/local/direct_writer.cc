#include "io/local/direct_writer.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "io/local/page_cache.h"

namespace tensorhaul::io {

std::unique_ptr<DirectWriter> DirectWriter::Open(int fd) {
  if (!IsOnLocalDisk(fd) || sysconf(_SC_PAGESIZE) != kPage) return nullptr;
  Descriptor file =
      Descriptor::Open(fmt::format("/proc/self/fd/{}", fd).c_str(), O_WRONLY | O_DIRECT);
  return file.valid() ? std::make_unique<DirectWriter>(std::move(file)) : nullptr;
}

int DirectWriter::Write(int64_t offset, std::span<const std::byte> bytes) {
  Scratch own = buffers_.Take();
  // One huge page is one request to the disk.
  std::byte* buffer = own.Get(2 * kHugePage);
  buffer += -reinterpret_cast<uintptr_t>(buffer) % kHugePage;
  int error = 0;
  for (int64_t done = 0; error == 0 && done < std::ssize(bytes); done += kHugePage) {
    const auto piece = bytes.subspan(done, std::min(kHugePage, std::ssize(bytes) - done));
    std::ranges::copy(piece, buffer);
    error = WriteFully(file_.get(), offset + done, {buffer, piece.size()});
  }
  buffers_.GiveBack(std::move(own));
  return error;
}

}  // namespace tensorhaul::io
