#include "kernels/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "base/dtypes.h"
#include "kernels/kernels.h"
#include "kernels/minifloat.h"

namespace tensorhaul::kernels {
namespace {

constexpr int64_t kBatch = 1024;  // Elements; their intermediate forms stay in the L1 cache.
constexpr int64_t kWidestElement = 16;

// The floating types that C++ lacks, which pass through float.
bool IsSmallFloat(DType dtype) { return IsFloating(dtype) && ElementSize(dtype) <= 2; }

template <typename Visitor>
bool VisitNative(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kI8:
      return visit(int8_t{});
    case DType::kU16:
      return visit(uint16_t{});
    case DType::kI16:
      return visit(int16_t{});
    case DType::kU32:
      return visit(uint32_t{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kU64:
      return visit(uint64_t{});
    case DType::kI64:
      return visit(int64_t{});
    case DType::kF64:
      return visit(double{});
    default:
      return visit(float{});
  }
}

template <typename To, typename From>
bool Fits(From value) {
  if constexpr (std::is_floating_point_v<To>) {
    return true;
  } else if constexpr (std::is_integral_v<From>) {
    return std::in_range<To>(value);
  } else {
    return value == std::trunc(value) &&
           value >= static_cast<double>(std::numeric_limits<To>::min()) &&
           value < std::ldexp(1.0, std::numeric_limits<To>::digits);
  }
}

template <typename From, typename To>
bool CastElements(const std::byte* in, std::byte* out, int64_t count, bool to_bool) {
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, in + (i * sizeof(From)), sizeof(From));
    if (to_bool) value = static_cast<From>(value != 0);
    if (!Fits<To>(value)) return false;
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8_t is a number here.
    const auto result = static_cast<To>(value);
    std::memcpy(out + (i * sizeof(To)), &result, sizeof(To));
  }
  return true;
}

bool CastNative(DType from, const std::byte* in, DType to, std::byte* out, int64_t count) {
  if (from == to) {
    std::memcpy(out, in, count * ElementSize(to));
    return true;
  }
  return VisitNative(from, [&]<typename From>(From) {
    return VisitNative(to, [&]<typename To>(To) {
      return CastElements<From, To>(in, out, count, to == DType::kBool);
    });
  });
}

bool IsFloatAligned(const std::byte* data) {
  return reinterpret_cast<uintptr_t>(data) % alignof(float) == 0;
}

// The bits of the smallest float that rounds to more than the largest finite value of `dtype`.
uint32_t OverflowThreshold(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
      return std::bit_cast<uint32_t>(0x1.FFp127F);
    case DType::kF8E8M0:
      return std::bit_cast<uint32_t>(0x1.8p127F);
    case DType::kF16:
      return std::bit_cast<uint32_t>(65520.0F);
    case DType::kF8E5M2:
    case DType::kF8E5M2Fnuz:
      return std::bit_cast<uint32_t>(61440.0F);
    case DType::kF8E4M3:
      return std::bit_cast<uint32_t>(464.0F) + 1;  // The tie rounds down to 448.
    case DType::kF8E4M3Fnuz:
      return std::bit_cast<uint32_t>(248.0F);
    default:
      return kF32Infinity;
  }
}

bool MayOverflow(DType from, DType to) {
  if (!IsFloating(to) || to == DType::kF64) return false;
  if (from == DType::kF64) return true;
  if (to == DType::kF32) return false;
  return to == DType::kBF16 ? from == DType::kF32 : to != DType::kF16 || !IsFp8(from);
}

// `Real` is float or double, which torch rounds to float first.
template <typename Real>
int64_t CountOverflows(const std::byte* values, int64_t count, DType to) {
  const uint32_t threshold = OverflowThreshold(to);
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Real value;
    std::memcpy(&value, values + (i * sizeof(Real)), sizeof(Real));
    const auto magnitude = std::bit_cast<uint32_t>(std::abs(static_cast<float>(value)));
    found += std::isfinite(value) && magnitude >= threshold ? 1 : 0;
  }
  return found;
}

void NarrowCounting(const float* values, DType to, std::byte* out, int64_t count,
                    int64_t* overflows) {
  const uint32_t largest = BestKernels().narrow(to, values, out, count);
  if (overflows != nullptr && largest >= OverflowThreshold(to)) {
    *overflows += CountOverflows<float>(reinterpret_cast<const std::byte*>(values), count, to);
  }
}

// At most kBatch elements, of real types.
bool CastBatch(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
               int64_t* overflows) {
  if (overflows != nullptr && from == DType::kF64) {
    *std::exchange(overflows, nullptr) += CountOverflows<double>(in, count, to);
  }
  if (from == to || (!IsSmallFloat(from) && !IsSmallFloat(to))) {
    return CastNative(from, in, to, out, count);
  }
  const Kernels& kernels = BestKernels();
  if (from == DType::kF32 && IsFloatAligned(in)) {
    NarrowCounting(reinterpret_cast<const float*>(in), to, out, count, overflows);
    return true;
  }
  if (to == DType::kF32 && IsFloatAligned(out)) {
    kernels.widen(from, in, reinterpret_cast<float*>(out), count);
    return true;
  }
  alignas(64) std::array<float, kBatch> floats;
  auto* const middle = reinterpret_cast<std::byte*>(floats.data());
  if (IsSmallFloat(from)) {
    kernels.widen(from, in, floats.data(), count);
  } else {
    CastNative(from, in, DType::kF32, middle, count);
  }
  if (!IsSmallFloat(to)) return CastNative(DType::kF32, middle, to, out, count);
  NarrowCounting(floats.data(), to, out, count, overflows);
  return true;
}

// Gives each of the real values at the start of `values` a zero imaginary part.
void SpreadToComplex(std::byte* values, int64_t count, int64_t width) {
  for (int64_t i = count; i-- > 0;) {
    std::memmove(values + (2 * i * width), values + (i * width), width);
    std::memset(values + (((2 * i) + 1) * width), 0, width);
  }
}

// Flips the top bit of each run of `width` bytes.
void FlipSigns(std::byte* values, int64_t bytes, int64_t width) {
  for (int64_t at = width - 1; at < bytes; at += width) values[at] ^= std::byte{0x80};
}

}  // namespace

bool CanCast(DType from, DType to) {
  return from == to ||
         (from < DType::kF4x2 && to < DType::kF4x2 && (IsComplex(to) || !IsComplex(from)));
}

bool Cast(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
          bool non_temporal, int64_t* overflows) {
  const int64_t in_width = ElementSize(from);
  const int64_t out_width = ElementSize(to);
  if (from == to) {
    BestKernels().copy_rows({in, 0}, {out, 0}, 1, count * out_width, non_temporal);
    return true;
  }
  if (IsComplex(from)) {
    return Cast(RealPart(from), in, RealPart(to), out, 2 * count, non_temporal, overflows);
  }
  if (!MayOverflow(from, RealPart(to))) overflows = nullptr;
  alignas(64) std::array<std::byte, kBatch * kWidestElement> staged;
  for (int64_t i = 0; i < count; i += kBatch) {
    const int64_t size = std::min(kBatch, count - i);
    std::byte* const batch = non_temporal ? staged.data() : out + (i * out_width);
    if (!CastBatch(from, in + (i * in_width), RealPart(to), batch, size, overflows)) return false;
    if (IsComplex(to)) SpreadToComplex(batch, size, out_width / 2);
    if (non_temporal) {
      BestKernels().copy_rows({batch, 0}, {out + (i * out_width), 0}, 1, size * out_width, true);
    }
  }
  return true;
}

int64_t CountInfiniteHalves(const std::byte* values, int64_t count) {
  alignas(64) std::array<float, kBatch> floats;
  const Kernels& kernels = BestKernels();
  int64_t found = 0;
  for (int64_t i = 0; i < count; i += kBatch) {
    const int64_t size = std::min(kBatch, count - i);
    kernels.widen(DType::kF16, values + (2 * i), floats.data(), size);
    if (kernels.largest_magnitude(floats.data(), size) < kF32Infinity) continue;
    found += std::count_if(floats.data(), floats.data() + size,
                           [](float value) { return std::isinf(value); });
  }
  return found;
}

void SwapBytes(DType dtype, std::byte* values, int64_t count) {
  const int64_t width = ElementSize(RealPart(dtype));
  const std::byte* const end = values + (count * ElementSize(dtype));
  for (; values != end; values += width) std::reverse(values, values + width);
}

void Conjugate(DType dtype, std::byte* values, int64_t count) {
  if (IsComplex(dtype)) FlipSigns(values, count * ElementSize(dtype), ElementSize(dtype));
}

void Negate(DType dtype, std::byte* values, int64_t count) {
  const int64_t width = ElementSize(RealPart(dtype));
  if (IsFloating(RealPart(dtype))) {
    FlipSigns(values, count * ElementSize(dtype), width);
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    uint64_t value = 0;
    std::memcpy(&value, values + (i * width), width);
    value = -value;
    std::memcpy(values + (i * width), &value, width);
  }
}

}  // namespace tensorhaul::kernels
