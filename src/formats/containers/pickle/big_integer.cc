#include "formats/containers/pickle/big_integer.h"

#include <cstdint>

namespace tensorhaul::pickle {

std::string TwosComplement(std::string_view decimal) {
  constexpr size_t kDigitsAtOnce = 16;
  const bool negative = decimal.starts_with('-');
  if (negative) decimal.remove_prefix(1);
  std::string bytes;
  for (size_t at = 0; at < decimal.size(); at += kDigitsAtOnce) {
    int64_t carry = 0;
    int64_t factor = 1;
    for (const char digit : decimal.substr(at, kDigitsAtOnce)) {
      carry = (carry * 10) + (digit - '0');
      factor *= 10;
    }
    for (size_t i = 0; i < bytes.size() || carry != 0; ++i) {
      if (i == bytes.size()) bytes += '\0';
      carry += static_cast<uint8_t>(bytes[i]) * factor;
      bytes[i] = static_cast<char>(carry & 0xFF);
      carry >>= 8;
    }
  }
  bool borrows = false;
  for (size_t i = 0; negative && i < bytes.size(); ++i) {
    bytes[i] = static_cast<char>(-static_cast<uint8_t>(bytes[i]) - (borrows ? 1 : 0));
    borrows = borrows || bytes[i] != 0;
  }
  if ((static_cast<int8_t>(bytes.back()) < 0) != negative) bytes += negative ? '\xFF' : '\0';
  return bytes;
}

}  // namespace tensorhaul::pickle
