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

// Twice the E2M1 values. With half the scales they give the same products, and then even 2^128 is
// a scale that a float can hold.
inline constexpr CodeTable kDoubledE2m1 = [] {
  CodeTable values = kE2m1;
  for (float& value : values) value *= 2;
  return values;
}();

// Writes the scales that a weight's exponent bytes stand for as bfloat16, which holds them exactly.
// Those of 4-bit codes are halved, to go with kDoubledE2m1.
void WidenExponents(const Encoding& weight, std::span<const std::byte> exponents, uint16_t* out);

// For lookup_nibbles: the scaled E2M1 values in `dtype` (bfloat16, float16 or float32), one table
// for each exponent byte.
const std::byte* E2m1Tables(Encoding::Scales kind, DType dtype);

// For lookup_nibbles: the unscaled values, as float32.
using FloatPlanes = std::array<std::byte, sizeof(CodeTable)>;
FloatPlanes MakeFloatPlanes(const CodeTable& values);

// For expand_e4m3: one table for each scale, or none if a scale is too extreme for that kernel.
void MakeE4m3Tables(std::span<const float> scales, std::vector<std::byte>& tables);

}  // namespace tensorhaul::quant
