#pragma once

#include <cstdint>

#include "tensorhaul/dtype.h"

namespace tensorhaul::kernels {

inline constexpr uint32_t kF32Infinity = 0x7F800000;
inline constexpr uint32_t kF32Nan = 0x7FC00000;
inline constexpr uint16_t kBf16Nan = 0x7FC0;

// The layout of a signed floating type with fewer exponent bits than float.
struct Minifloat {
  enum Specials {
    kIeee,        // The top exponent holds infinity and the NaNs.
    kOneNan,      // All ones is NaN. There is no infinity: overflow saturates.
    kNanForZero,  // The pattern of -0 is NaN, and overflow gives it.
  };

  int bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  constexpr int32_t sign() const { return 1 << (bits - 1); }
  constexpr int32_t smallest_normal() const { return 1 << mantissa_bits; }
  // The magnitude that too large a value gets.
  constexpr int32_t overflow() const {
    if (specials == kIeee) return sign() - smallest_normal();
    return specials == kOneNan ? sign() - 2 : sign();
  }
};

inline constexpr Minifloat kHalf{16, 10, 15, Minifloat::kIeee};

constexpr Minifloat MinifloatOf(DType dtype) {
  switch (dtype) {
    case DType::kF8E4M3:
      return {8, 3, 7, Minifloat::kOneNan};
    case DType::kF8E5M2:
      return {8, 2, 15, Minifloat::kIeee};
    case DType::kF8E4M3Fnuz:
      return {8, 3, 8, Minifloat::kNanForZero};
    case DType::kF8E5M2Fnuz:
      return {8, 2, 16, Minifloat::kNanForZero};
    default:
      return kHalf;
  }
}

}  // namespace tensorhaul::kernels
