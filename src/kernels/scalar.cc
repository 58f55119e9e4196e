// The definition of every kernel's bits, written for clarity.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/kernels.h"
#include "kernels/minifloat.h"

static_assert(std::endian::native == std::endian::little);

namespace tensorhaul::kernels {
namespace {

float FromBits(uint32_t bits) { return std::bit_cast<float>(bits); }

float Decode(const Minifloat& type, int32_t code) {
  const uint32_t sign = (code & type.sign()) != 0 ? 0x80000000 : 0;
  const int32_t magnitude = code & (type.sign() - 1);
  const int32_t exponent = magnitude >> type.mantissa_bits;
  const int32_t mantissa = magnitude & (type.smallest_normal() - 1);
  if (type.specials == Minifloat::kIeee && magnitude >= type.overflow()) {
    return FromBits(sign | (mantissa == 0 ? kF32Infinity : kF32Nan) |
                    (mantissa << (23 - type.mantissa_bits)));
  }
  if ((type.specials == Minifloat::kOneNan && magnitude == type.sign() - 1) ||
      (type.specials == Minifloat::kNanForZero && code == type.sign())) {
    return FromBits(sign | kF32Nan);
  }
  const float value =
      std::ldexp(static_cast<float>(mantissa + (exponent > 0 ? type.smallest_normal() : 0)),
                 std::max(exponent, 1) - type.bias - type.mantissa_bits);
  return sign != 0 ? -value : value;
}

int32_t Encode(const Minifloat& type, float value) {
  const int32_t sign = std::signbit(value) ? type.sign() : 0;
  if (std::isnan(value)) {
    if (type.specials == Minifloat::kNanForZero) return type.sign();
    // Half keeps the top of the payload, as the x86 and Arm instructions do.
    const uint32_t payload = (std::bit_cast<uint32_t>(value) >> 13) & 0x1FF;
    return sign | static_cast<int32_t>(type.bits == 16 ? 0x7E00 | payload : 0x7F);
  }
  const float magnitude = std::min(std::abs(value), 0x1p30F);
  const int lowest = 1 - type.bias;
  const int exponent = magnitude == 0 ? lowest : std::max(std::ilogb(magnitude), lowest);
  const float steps = std::nearbyint(std::ldexp(magnitude, type.mantissa_bits - exponent));
  const int32_t code = std::min(
      ((exponent - lowest) << type.mantissa_bits) + static_cast<int32_t>(steps), type.overflow());
  return type.specials == Minifloat::kNanForZero && code == 0 ? 0 : sign | code;
}

float DecodeAny(DType type, uint32_t code) {
  if (type == DType::kBF16) return FromBits(code << 16);
  if (type != DType::kF8E8M0) return Decode(MinifloatOf(type), static_cast<int32_t>(code));
  return code == 255 ? FromBits(kF32Nan) : std::ldexp(1.0F, static_cast<int>(code) - 127);
}

uint32_t EncodeAny(DType type, float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (type == DType::kBF16) {
    return std::isnan(value) ? kBf16Nan : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
  if (type != DType::kF8E8M0) return Encode(MinifloatOf(type), value);
  // torch drops the sign, and rounds ties up except at 2^-127.
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  return magnitude == 0x400000 ? 0 : std::min((magnitude + 0x400000) >> 23, 255U);
}

void Widen(DType from, const std::byte* in, float* out, int64_t count) {
  const int64_t width = ElementSize(from);
  for (int64_t i = 0; i < count; ++i) {
    uint32_t code = 0;
    std::memcpy(&code, in + (i * width), width);
    out[i] = DecodeAny(from, code);
  }
}

uint32_t LargestMagnitude(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<uint32_t>(values[i]) & 0x7FFFFFFF);
  }
  return largest;
}

uint32_t Narrow(DType to, const float* in, std::byte* out, int64_t count) {
  const int64_t width = ElementSize(to);
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t code = EncodeAny(to, in[i]);
    std::memcpy(out + (i * width), &code, width);
  }
  return LargestMagnitude(in, count);
}

int64_t GroupOf(int64_t index, Groups groups) {
  return index < groups.first ? 0 : 1 + ((index - groups.first) / groups.size);
}

void Scale(float* values, int64_t count, const float* scales, Groups groups) {
  for (int64_t i = 0; i < count; ++i) {
    const float product = values[i] * scales[GroupOf(i, groups)];
    values[i] = std::isnan(product) ? FromBits(kF32Nan) : product;
  }
}

bool ExpandE4m3(const std::byte* codes, int64_t count, const std::byte* tables, Groups groups,
                std::byte* out, bool /*non_temporal*/) {
  for (int64_t i = 0; i < count; ++i) {
    const int code = std::to_integer<int>(codes[i]);
    if ((code & 0x7F) == 0x7F) return false;
    const int exponent = (code >> 3) & 15;
    const std::byte* entry =
        tables + (GroupOf(i, groups) * 2 * kTableEntries) + (code & 7) + (exponent > 0 ? 8 : 0);
    const int base = std::to_integer<int>(entry[0]) | std::to_integer<int>(entry[kTableEntries])
                                                          << 8;
    const auto value = static_cast<uint16_t>((base ^ ((code & 0x80) << 8)) + ((code & 0x7F) * 16));
    std::memcpy(out + (2 * i), &value, 2);
  }
  return true;
}

void LookupNibbles(const std::byte* codes, int64_t count, const std::byte* tables,
                   const std::byte* table_ids, int64_t width, std::byte* out) {
  for (int64_t i = 0; i < count; ++i) {
    const int code = std::to_integer<int>(codes[i / 2] >> (i % 2 * 4)) & 15;
    const int64_t table = std::to_integer<int>(table_ids[i / kNibbleGroup]);
    for (int64_t plane = 0; plane < width; ++plane) {
      out[(i * width) + plane] = tables[(((table * width) + plane) * kTableEntries) + code];
    }
  }
}

void ExpandE2m1(const std::byte* pairs, const std::byte* exponents, int64_t count, Rows out,
                bool /*non_temporal*/) {
  for (int64_t i = 0; i < count; ++i) {
    for (int row = 0; row < 2; ++row) {
      const int code = std::to_integer<int>(pairs[i] >> (4 * row)) & 15;
      const int exponent = (code & 7) == 0 ? 0 : std::to_integer<int>(exponents[i]) - 1;
      const auto value = static_cast<uint16_t>(kE2m1Bits[code] + (exponent << 7));
      std::memcpy(out.data + (row * out.stride) + (2 * i), &value, 2);
    }
  }
}

void Transpose(ConstRows in, Rows out, int64_t rows, int64_t columns, int64_t width) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(out.data + (c * out.stride) + (r * width),
                  in.data + (r * in.stride) + (c * width), width);
    }
  }
}

void CopyRows(ConstRows in, Rows out, int64_t rows, int64_t bytes, bool /*non_temporal*/) {
  for (int64_t r = 0; r < rows; ++r) {
    std::memcpy(out.data + (r * out.stride), in.data + (r * in.stride), bytes);
  }
}

void Dequantize(const float* codes, int64_t count, const Scaling& scaling, DType to, std::byte* out,
                bool /*non_temporal*/) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t group = GroupOf(i, scaling.groups);
    const float zero = scaling.zeros != nullptr ? scaling.zeros[group] : 0;
    float value = (codes[i] - zero) * scaling.scales[group] * scaling.factor;
    if (std::isnan(value)) value = FromBits(kF32Nan);
    if (to == DType::kF32) {
      std::memcpy(out + (4 * i), &value, 4);
    } else {
      Narrow(to, &value, out + (2 * i), 1);
    }
  }
}

void UnpackRow(const std::byte* in, int64_t count, FieldFormat format, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t bit = format.Position(i) * format.bits;
    int pair = std::to_integer<int>(in[bit / 8]);
    if ((bit % 8) + format.bits > 8) pair |= std::to_integer<int>(in[(bit / 8) + 1]) << 8;
    int field = (pair >> (bit % 8)) & ((1 << format.bits) - 1);
    if (format.is_signed && field > 127) field -= 256;
    out[i] = static_cast<float>(field - format.offset);
  }
}

void UnpackAcross(ConstRows words, int shift, int64_t count, FieldFormat format, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    uint32_t low = 0;
    uint32_t high = 0;
    std::memcpy(&low, words.data + (4 * i), 4);
    if (shift + format.bits > 32) std::memcpy(&high, words.data + words.stride + (4 * i), 4);
    const uint64_t field = ((low | uint64_t{high} << 32) >> shift) & ((1U << format.bits) - 1);
    out[i] = static_cast<float>(static_cast<int>(field) - format.offset);
  }
}

void SplitPlanes(const std::byte* values, int64_t tables, std::byte* out) {
  for (int64_t i = 0; i < tables * kTableEntries; ++i) {
    std::byte* const entry = out + (i / kTableEntries * 2 * kTableEntries) + (i % kTableEntries);
    entry[0] = values[2 * i];
    entry[kTableEntries] = values[(2 * i) + 1];
  }
}

Squares QuantizeE4m3(const float* values, int64_t count, float multiplier, std::byte* codes) {
  constexpr Minifloat kLayout = MinifloatOf(DType::kF8E4M3);
  Squares sums;
  for (int64_t i = 0; i < count; ++i) {
    const float scaled = std::clamp(values[i] * multiplier, -kLargestE4m3, kLargestE4m3);
    const int32_t code = Encode(kLayout, scaled);
    codes[i] = static_cast<std::byte>(code);
    const double error = Decode(kLayout, code) - scaled;
    sums.values += double{scaled} * scaled;
    sums.errors += error * error;
  }
  return sums;
}

void AddProduct(float* values, int64_t rows, int64_t columns, const Product& product) {
  const auto [left, right, rank, scale] = product;
  for (int64_t i = 0; i < rows * columns; ++i) {
    float sum = 0;
    for (int64_t k = 0; k < rank; ++k) {
      sum += left[(i / columns * rank) + k] * right[(k * columns) + (i % columns)];
    }
    const float value = values[i] + (sum * scale);
    values[i] = std::isnan(value) ? std::bit_cast<float>(kF32Nan) : value;
  }
}

Extent ExtentOf(DType from, const std::byte* in, int64_t count, float scale) {
  constexpr auto kInfinity = std::bit_cast<float>(kF32Infinity);
  Extent extent{kInfinity, -kInfinity, 0, 0};
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    float value = 0;
    if (from == DType::kF32) {
      std::memcpy(&value, in + (4 * i), 4);
    } else {
      Widen(from, in + (2 * i), &value, 1);
    }
    extent.min = std::min(extent.min, value);
    extent.max = std::max(extent.max, value);
    extent.zeros += value == 0 ? 1 : 0;
    squares += double{value * scale} * (value * scale);
  }
  extent.squares = static_cast<float>(squares);
  return extent;
}

}  // namespace

const Kernels& ScalarKernels() {
  static constexpr Kernels kScalar{
      "scalar",     Widen,       Narrow,           Scale,        ExpandE4m3, LookupNibbles,
      ExpandE2m1,   Transpose,   CopyRows,         [] {},        Dequantize, UnpackRow,
      UnpackAcross, SplitPlanes, LargestMagnitude, QuantizeE4m3, AddProduct, ExtentOf};
  return kScalar;
}

}  // namespace tensorhaul::kernels
