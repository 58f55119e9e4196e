#include "extras/calls/blob_writer.h"

#include <algorithm>
#include <cstring>

#include "base/crc.h"

namespace tensorhaul::calls {

Blob BlobWriter::Add(std::span<const std::byte> bytes) {
  if (bytes.empty()) return {};
  const std::pair key(std::ssize(bytes), Crc32(bytes));
  for (auto [known, end] = offsets_.equal_range(key); known != end; ++known) {
    if (Holds(known->second, bytes)) return {known->second, key.first, key.second};
  }
  file_->WriteAt(size_, bytes);
  offsets_.emplace(key, size_);
  return {std::exchange(size_, size_ + key.first), key.first, key.second};
}

// Equal checksums are not enough, since a large recording has some by chance.
bool BlobWriter::Holds(int64_t offset, std::span<const std::byte> bytes) {
  constexpr size_t kStep = size_t{256} << 10;
  std::vector<std::byte> buffer(std::min(kStep, bytes.size()));
  for (size_t at = 0; at < bytes.size(); at += kStep) {
    const std::span stored = std::span(buffer).first(std::min(kStep, bytes.size() - at));
    file_->ReadBack(offset + static_cast<int64_t>(at), stored);
    if (std::memcmp(stored.data(), bytes.data() + at, stored.size()) != 0) return false;
  }
  return true;
}

}  // namespace tensorhaul::calls
