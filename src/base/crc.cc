#include "base/crc.h"

#include <libdeflate.h>
#include <zlib.h>

namespace tensorhaul {

uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far) {
  // libdeflate takes a null pointer as a request for the initial value.
  return bytes.empty() ? so_far : libdeflate_crc32(so_far, bytes.data(), bytes.size());
}

void CrcAccumulator::Add(std::span<const std::byte> piece, int64_t bytes_after) {
  // Combining is linear, so each piece's share is its own CRC moved to its place.
  value_ ^= static_cast<uint32_t>(crc32_combine(Crc32(piece), 0, bytes_after));
  bytes_added_ += static_cast<int64_t>(piece.size());
}

}  // namespace tensorhaul
