#include "base/crc.h"

#include <libdeflate.h>
#include <zlib.h>

#include <utility>

// libdeflate multiplies 64 bytes at once from version 1.20 on, but Debian 12 and Ubuntu 24.04 have
// earlier ones. Their CRC takes as long as the read that it checks.
#if defined(__x86_64__) && LIBDEFLATE_VERSION_MAJOR == 1 && LIBDEFLATE_VERSION_MINOR < 20
#define TENSORHAUL_FOLDS_CRC
#include <immintrin.h>

#include <cstring>
#endif

namespace tensorhaul {
namespace {

#ifdef TENSORHAUL_FOLDS_CRC

constexpr size_t kFoldBytes = 256;

// x to this power, modulo the CRC's polynomial, with the bits reversed as zip has them.
constexpr int64_t PowerOfX(size_t exponent) {
  uint32_t power = 0x80000000;
  for (size_t i = 0; i < exponent; ++i) power = (power >> 1) ^ (power % 2 * 0xEDB88320);
  return power;
}

// Folds one or more whole blocks into a single one that leaves the same remainder.
[[gnu::target("avx512f,vpclmulqdq")]] uint32_t FoldedCrc(std::span<const std::byte> blocks,
                                                         uint32_t so_far) {
  constexpr int64_t kLow = PowerOfX((8 * kFoldBytes) + 31);
  constexpr int64_t kHigh = PowerOfX((8 * kFoldBytes) - 33);
  constexpr int kXorOfThree = 0x96;
  const __m512i factors = _mm512_set_epi64(kHigh, kLow, kHigh, kLow, kHigh, kLow, kHigh, kLow);
  __m512i folded[kFoldBytes / 64];  // NOLINT(modernize-avoid-c-arrays): it keeps its alignment.
  std::memcpy(folded, blocks.data(), kFoldBytes);
  folded[0] ^= _mm512_set_epi64(0, 0, 0, 0, 0, 0, 0, ~so_far);
  for (size_t at = kFoldBytes; at < blocks.size();) {
#pragma GCC unroll 4
    for (__m512i& part : folded) {
      part = _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(part, factors, 0x00),
                                       _mm512_clmulepi64_epi128(part, factors, 0x11),
                                       _mm512_loadu_si512(&blocks[at]), kXorOfThree);
      at += sizeof(part);
    }
  }
  return libdeflate_crc32(~0U, folded, kFoldBytes);
}

#endif

}  // namespace

uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far) {
#ifdef TENSORHAUL_FOLDS_CRC
  if (bytes.size() >= 4 * kFoldBytes && __builtin_cpu_supports("avx512f") &&
      __builtin_cpu_supports("vpclmulqdq")) {
    const size_t whole = bytes.size() / kFoldBytes * kFoldBytes;
    so_far = FoldedCrc(bytes.first(whole), so_far);
    bytes = bytes.subspan(whole);
  }
#endif
  // libdeflate takes a null pointer as a request for the initial value.
  return bytes.empty() ? so_far : libdeflate_crc32(so_far, bytes.data(), bytes.size());
}

// Combining is linear, so each piece's share is its own CRC moved to its place.
void CrcAccumulator::Series::Add(std::span<const std::byte> piece, int64_t bytes_after) {
  if (bytes_after > bytes_after_) Flush();
  const int64_t distance = bytes_added_ > 0 ? bytes_after_ - bytes_after : 0;
  value_ = static_cast<uint32_t>(crc32_combine(value_, Crc32(piece), distance));
  bytes_added_ += std::ssize(piece);
  bytes_after_ = bytes_after;
}

void CrcAccumulator::Series::Flush() {
  if (bytes_added_ == 0) return;
  whole_.value_ ^= static_cast<uint32_t>(crc32_combine(std::exchange(value_, 0), 0, bytes_after_));
  whole_.bytes_added_ += std::exchange(bytes_added_, 0);
}

}  // namespace tensorhaul
