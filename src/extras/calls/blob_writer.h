#pragma once

#include <map>
#include <memory>
#include <memory_resource>
#include <span>

#include "extras/calls/layout.h"
#include "io/output.h"

namespace tensorhaul::calls {

// Appends blobs to a file, each only once.
class BlobWriter {
 public:
  explicit BlobWriter(std::unique_ptr<io::OutputFile> file) : file_(std::move(file)) {}

  Blob Add(std::span<const std::byte> bytes);
  int64_t size() const { return size_; }
  void Finish() { file_->Finish(); }

 private:
  bool Holds(int64_t offset, std::span<const std::byte> bytes);

  std::unique_ptr<io::OutputFile> file_;
  // Lasting nodes among a model's passing tensors would keep the heap from reusing their space.
  std::pmr::monotonic_buffer_resource nodes_{size_t{1} << 20};
  // By size and checksum.
  std::pmr::multimap<std::pair<int64_t, uint32_t>, int64_t> offsets_{&nodes_};
  int64_t size_ = 0;
};

}  // namespace tensorhaul::calls
