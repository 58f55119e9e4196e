#pragma once

#include <cstdint>
#include <string_view>

#include "tensorhaul/export.h"

namespace tensorhaul {

enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kF8E4M3,  // torch's float8_e4m3fn
  kF8E5M2,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kF8E8M0,
  kC32,
  kC64,
  kC128,
  kF4x2,  // Two E2M1 values in a byte; shapes count pairs, as in torch.
  // Bit-packed types whose rows need not end on a byte. They are listed and copied, never sliced.
  kF4,
  kF6E2M3,
  kF6E3M2,
};

// torch's name without the module: "bfloat16".
TENSORHAUL_API std::string_view DTypeName(DType dtype);

// Takes the usual spellings in any case: "bf16", "BFloat16", "torch.bfloat16".
TENSORHAUL_API DType ParseDType(std::string_view name);

// Bytes in one element; 1 for the bit-packed types.
TENSORHAUL_API int64_t ElementSize(DType dtype);

// True for the real floating types of 8 bits or more.
TENSORHAUL_API bool IsFloating(DType dtype);

}  // namespace tensorhaul
