#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "quant/encoding.h"

// Look-up tables for the kernels. Each is computed by the general kernels, so that a fast path
// cannot disagree with them.
namespace tensorhaul::quant {

// The scale that each exponent byte stands for.
const std::array<float, 256>& ExponentValues(Encoding::Scales kind);

// For lookup_nibbles: the scaled E2M1 values in `dtype` (bfloat16, float16 or float32), one table
// for each exponent byte.
const std::byte* E2m1Tables(Encoding::Scales kind, DType dtype);

// For lookup_nibbles: the unscaled values, as float32.
using FloatPlanes = std::array<std::byte, sizeof(CodeTable)>;
FloatPlanes MakeFloatPlanes(const CodeTable& values);

// For expand_e4m3: one table for each scale, or none if a scale is too extreme for that kernel.
void MakeE4m3Tables(std::span<const float> scales, std::vector<std::byte>& tables);

}  // namespace tensorhaul::quant
