#include "kernels/measure.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>

#include "base/dtypes.h"
#include "kernels/cast.h"

namespace tensorhaul::kernels {
namespace {

constexpr int64_t kBlock = 1024;

template <typename T>
T LoadAt(const std::byte* data, size_t index) {
  T value;
  std::memcpy(&value, data + (index * sizeof(T)), sizeof(T));
  return value;
}

// Counts the codes whose magnitude lies above that of the largest code that is a number.
template <typename Bits>
int64_t CountAbove(std::span<const std::byte> elements, Bits largest) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
  int64_t count = 0;
  for (size_t i = 0; i < elements.size() / sizeof(Bits); ++i) {
    count += static_cast<Bits>(LoadAt<Bits>(elements.data(), i) & kMagnitude) > largest ? 1 : 0;
  }
  return count;
}

template <typename T, typename Real>
void ToReals(const std::byte* data, int64_t count, Real* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<Real>(LoadAt<T>(data, i));
}

template <typename Real>
void ToReals(DType dtype, const std::byte* data, int64_t count, Real* out) {
  switch (dtype) {
    case DType::kI8:
      return ToReals<int8_t>(data, count, out);
    case DType::kI16:
      return ToReals<int16_t>(data, count, out);
    case DType::kI32:
      return ToReals<int32_t>(data, count, out);
    case DType::kI64:
      return ToReals<int64_t>(data, count, out);
    case DType::kU16:
      return ToReals<uint16_t>(data, count, out);
    case DType::kU32:
      return ToReals<uint32_t>(data, count, out);
    case DType::kU64:
      return ToReals<uint64_t>(data, count, out);
    case DType::kF32:
      return ToReals<float>(data, count, out);
    case DType::kF64:
      return ToReals<double>(data, count, out);
    default:
      break;
  }
  if (!IsFloating(dtype)) return ToReals<uint8_t>(data, count, out);
  alignas(64) std::array<std::byte, kBlock * sizeof(float)> floats;
  std::ignore = Cast(dtype, data, DType::kF32, floats.data(), count, false);
  ToReals<float>(floats.data(), count, out);
}

template <typename Real>
Deviation Measure(DType a_type, std::span<const std::byte> a, DType b_type,
                  std::span<const std::byte> b, double atol, double rtol) {
  constexpr double kFar = std::numeric_limits<double>::infinity();
  const int64_t total = std::ssize(a) / ElementSize(a_type);
  std::array<Real, kBlock> xs;
  std::array<Real, kBlock> ys;
  Deviation found;
  for (int64_t at = 0; at < total; at += kBlock) {
    const int64_t count = std::min(kBlock, total - at);
    ToReals(a_type, a.data() + (at * ElementSize(a_type)), count, xs.data());
    ToReals(b_type, b.data() + (at * ElementSize(b_type)), count, ys.data());
    for (int64_t i = 0; i < count; ++i) {
      if (xs[i] == ys[i] || (std::isnan(xs[i]) && std::isnan(ys[i]))) continue;
      const bool finite = std::isfinite(xs[i]) && std::isfinite(ys[i]);
      const double error = finite ? static_cast<double>(std::abs(xs[i] - ys[i])) : kFar;
      const double size = finite ? static_cast<double>(std::abs(ys[i])) : 0;
      found.any = true;
      found.beyond_tolerance += !finite || error > atol + (rtol * size) ? 1 : 0;
      found.absolute = std::max(found.absolute, error);
      found.relative = std::max(found.relative, size > 0 ? error / size : kFar);
    }
  }
  return found;
}

}  // namespace

int64_t CountNans(DType dtype, std::span<const std::byte> elements) {
  switch (RealPart(dtype)) {
    case DType::kF16:
      return CountAbove<uint16_t>(elements, 0x7C00);
    case DType::kBF16:
      return CountAbove<uint16_t>(elements, 0x7F80);
    case DType::kF32:
      return CountAbove<uint32_t>(elements, 0x7F800000);
    case DType::kF64:
      return CountAbove<uint64_t>(elements, 0x7FF0000000000000);
    case DType::kF8E4M3:
      return CountAbove<uint8_t>(elements, 0x7E);
    case DType::kF8E5M2:
      return CountAbove<uint8_t>(elements, 0x7C);
    case DType::kF8E4M3Fnuz:
    case DType::kF8E5M2Fnuz:
      return std::ranges::count(elements, std::byte{0x80});
    case DType::kF8E8M0:
      return std::ranges::count(elements, std::byte{0xFF});
    default:
      return 0;
  }
}

void Deviation::Add(const Deviation& other) {
  any = any || other.any;
  beyond_tolerance += other.beyond_tolerance;
  absolute = std::max(absolute, other.absolute);
  relative = std::max(relative, other.relative);
}

bool AreComparable(DType a, DType b) {
  return a == b || (IsComplex(a) == IsComplex(b) && std::max(a, b) < DType::kF4x2);
}

Deviation MeasureDeviation(DType a_type, std::span<const std::byte> a, DType b_type,
                           std::span<const std::byte> b, double atol, double rtol) {
  if (a.empty() || (a_type == b_type && std::memcmp(a.data(), b.data(), a.size()) == 0)) return {};
  // A double cannot tell all 64-bit integers apart.
  const auto is_long = [](DType dtype) { return dtype == DType::kI64 || dtype == DType::kU64; };
  const auto measure = is_long(a_type) || is_long(b_type) ? Measure<long double> : Measure<double>;
  return measure(RealPart(a_type), a, RealPart(b_type), b, atol, rtol);
}

}  // namespace tensorhaul::kernels
