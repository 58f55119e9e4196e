#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorhaul {

// The unsigned number in `bytes`, which are at most 8.
inline uint64_t ReadLittle(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = (value << 8) | static_cast<uint8_t>(bytes[i]);
  return value;
}

// Appends the low `width` bytes of `value`.
inline void AppendLittle(std::string& out, uint64_t value, int width) {
  for (int i = 0; i < width; ++i) out += static_cast<char>(value >> (8 * i));
}

}  // namespace tensorhaul
