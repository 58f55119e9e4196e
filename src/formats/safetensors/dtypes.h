#pragma once

#include <array>
#include <string_view>

#include "tensorhaul/dtype.h"

namespace tensorhaul::formats::safetensors {

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr std::string_view kMetadataKey = "__metadata__";

struct DTypeName {
  std::string_view name;
  DType dtype;
};

// In the order in which the reference writer lays tensors out, which keeps each one aligned.
inline constexpr auto kDTypeNames = std::to_array<DTypeName>({
    {"U64", DType::kU64},
    {"I64", DType::kI64},
    {"F64", DType::kF64},
    {"C64", DType::kC64},
    {"F32", DType::kF32},
    {"U32", DType::kU32},
    {"I32", DType::kI32},
    {"BF16", DType::kBF16},
    {"F16", DType::kF16},
    {"U16", DType::kU16},
    {"I16", DType::kI16},
    {"F8_E5M2FNUZ", DType::kF8E5M2Fnuz},
    {"F8_E4M3FNUZ", DType::kF8E4M3Fnuz},
    {"F8_E8M0", DType::kF8E8M0},
    {"F8_E4M3", DType::kF8E4M3},
    {"F8_E5M2", DType::kF8E5M2},
    {"I8", DType::kI8},
    {"U8", DType::kU8},
    {"F6_E3M2", DType::kF6E3M2},
    {"F6_E2M3", DType::kF6E2M3},
    {"F4", DType::kF4},
    {"BOOL", DType::kBool},
});

}  // namespace tensorhaul::formats::safetensors
