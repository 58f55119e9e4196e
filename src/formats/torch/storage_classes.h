#pragma once

#include <array>
#include <string_view>

#include "tensorhaul/dtype.h"

namespace tensorhaul::formats::torch {

struct StorageClass {
  std::string_view name;
  DType dtype;
};

// Each dtype's first row is the class to write. The others use an untyped storage.
inline constexpr auto kStorageClasses = std::to_array<StorageClass>({
    {"DoubleStorage", DType::kF64},       {"FloatStorage", DType::kF32},
    {"HalfStorage", DType::kF16},         {"BFloat16Storage", DType::kBF16},
    {"LongStorage", DType::kI64},         {"IntStorage", DType::kI32},
    {"ShortStorage", DType::kI16},        {"CharStorage", DType::kI8},
    {"ByteStorage", DType::kU8},          {"BoolStorage", DType::kBool},
    {"ComplexFloatStorage", DType::kC64}, {"ComplexDoubleStorage", DType::kC128},
    {"UntypedStorage", DType::kU8},       {"_UntypedStorage", DType::kU8},
    {"QInt8Storage", DType::kI8},         {"QUInt8Storage", DType::kU8},
    {"QInt32Storage", DType::kI32},       {"QUInt4x2Storage", DType::kU8},
    {"QUInt2x4Storage", DType::kU8},
});

}  // namespace tensorhaul::formats::torch
