#pragma once

#include <optional>
#include <string_view>

#include "tensorhaul/dtype.h"

namespace tensorhaul {

// The inverse of DTypeName: exact, with no other spellings.
std::optional<DType> DTypeFromName(std::string_view name);

inline bool IsFp8(DType dtype) { return dtype >= DType::kF8E4M3 && dtype <= DType::kF8E5M2Fnuz; }
inline bool IsComplex(DType dtype) { return dtype >= DType::kC32 && dtype <= DType::kC128; }
inline bool IsBitPacked(DType dtype) { return dtype >= DType::kF4; }
// The types that a quantized weight can be read as.
inline bool IsWideFloat(DType dtype) { return dtype >= DType::kF16 && dtype <= DType::kF64; }

// The types in which quantized weights are stored.
inline bool CanHoldCodes(DType dtype) {
  return dtype == DType::kI32 || dtype == DType::kU32 ||
         (dtype != DType::kBool && ElementSize(dtype) == 1);
}

// The type of a complex number's two parts; any other type is its own.
inline DType RealPart(DType dtype) {
  if (dtype == DType::kC32) return DType::kF16;
  if (dtype == DType::kC64) return DType::kF32;
  return dtype == DType::kC128 ? DType::kF64 : dtype;
}

// Bits in one element.
int64_t ElementBits(DType dtype);

}  // namespace tensorhaul
