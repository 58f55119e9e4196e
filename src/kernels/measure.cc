#include "kernels/measure.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>

#include "base/dtypes.h"
#include "kernels/cast.h"
#include "kernels/kernels.h"

namespace tensorhaul::kernels {
namespace {

constexpr int64_t kBlock = 2048;

template <typename T>
T LoadAt(const std::byte* data, size_t index) {
  T value;
  std::memcpy(&value, data + (index * sizeof(T)), sizeof(T));
  return value;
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

// A double holds neither all 64-bit integers nor the squares of all doubles.
bool NeedsLongDouble(DType dtype) {
  return dtype == DType::kI64 || dtype == DType::kU64 || dtype == DType::kF64;
}

// Takes a block of any values.
template <typename Real>
Tally TallyEach(DType dtype, const std::byte* data, int64_t count) {
  std::array<Real, kBlock> values;
  ToReals(dtype, data, count, values.data());
  Tally tally;
  Real squares = 0;
  for (const Real value : std::span(values).first(count)) {
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? tally.nans : tally.infinities);
      continue;
    }
    tally.zeros += value == 0 ? 1 : 0;
    tally.min = std::min(tally.min, static_cast<double>(value));
    tally.max = std::max(tally.max, static_cast<double>(value));
    squares += value * value;
  }
  tally.finite = count - tally.nans - tally.infinities;
  tally.squares = squares;
  return tally;
}

// Tallies blocks of floats with the vector kernel. That sums in floats, so the values are scaled to
// where their squares neither overflow nor vanish. One block's scale mostly suits the next.
class FloatTallier {
 public:
  Tally Of(DType dtype, const std::byte* data, int64_t count) {
    if (ElementSize(dtype) == 1) {
      BestKernels().widen(dtype, data, widened_.data(), count);
      return Of(DType::kF32, reinterpret_cast<const std::byte*>(widened_.data()), count);
    }
    Extent extent = BestKernels().extent(dtype, data, count, scale_);
    const float largest = std::max(-extent.min, extent.max);
    if (std::isnan(extent.squares) || std::isinf(largest))
      return TallyEach<double>(dtype, data, count);
    if (const float scaled = largest * scale_; largest > 0 && (scaled < 1 || scaled > 0x1p56F)) {
      scale_ = std::ldexp(1.0F, std::min(40 - std::ilogb(largest), 127));
      extent = BestKernels().extent(dtype, data, count, scale_);
    }
    return {count,
            0,
            0,
            extent.zeros,
            extent.min,
            extent.max,
            extent.squares / (double{scale_} * scale_)};
  }

 private:
  float scale_ = 0x1p40F;
  std::array<float, kBlock> widened_;
};

template <typename Real>
void CountSpecial(Real value, Deviation::Side& side) {
  side.nans += std::isnan(value) ? 1 : 0;
  side.infinities += std::isinf(value) ? 1 : 0;
}

template <typename Real>
Deviation MeasureBlock(const Real* xs, const Real* ys, int64_t count, double atol, double rtol) {
  constexpr double kFar = std::numeric_limits<double>::infinity();
  Deviation found;
  Real x_squares = 0;
  Real y_squares = 0;
  Real squared_errors = 0;
  Real products = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Real x = xs[i];
    const Real y = ys[i];
    if (!std::isfinite(x) || !std::isfinite(y)) {
      CountSpecial(x, found.a);
      CountSpecial(y, found.b);
      if (x == y || (std::isnan(x) && std::isnan(y))) continue;
      ++found.beyond_tolerance;
      found.absolute = found.relative = kFar;
      continue;
    }
    x_squares += x * x;
    y_squares += y * y;
    products += x * y;
    squared_errors += (x - y) * (x - y);
    const auto error = static_cast<double>(std::abs(x - y));
    const auto size = static_cast<double>(std::abs(y));
    found.beyond_tolerance += error > atol + (rtol * size) ? 1 : 0;
    found.absolute = std::max(found.absolute, error);
    // Where both are zero this is NaN, which std::max passes over.
    found.relative = std::max(found.relative, error / size);
  }
  found.a.squares = x_squares;
  found.b.squares = y_squares;
  found.squared_errors = squared_errors;
  found.products = products;
  return found;
}

template <typename Real>
Deviation Measure(DType a_type, std::span<const std::byte> a, DType b_type,
                  std::span<const std::byte> b, double atol, double rtol) {
  const int64_t total = std::ssize(a) / ElementSize(a_type);
  std::array<Real, kBlock> xs;
  std::array<Real, kBlock> ys;
  Deviation found;
  for (int64_t at = 0; at < total; at += kBlock) {
    const int64_t count = std::min(kBlock, total - at);
    ToReals(a_type, a.data() + (at * ElementSize(a_type)), count, xs.data());
    ToReals(b_type, b.data() + (at * ElementSize(b_type)), count, ys.data());
    found.Add(MeasureBlock(xs.data(), ys.data(), count, atol, rtol));
  }
  return found;
}

}  // namespace

void Tally::Add(const Tally& other) {
  finite += other.finite;
  nans += other.nans;
  infinities += other.infinities;
  zeros += other.zeros;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  squares += other.squares;
}

Tally TallyOf(DType dtype, std::span<const std::byte> elements) {
  const DType real = RealPart(dtype);
  const int64_t width = ElementSize(real);
  const int64_t total = std::ssize(elements) / width;
  FloatTallier floats;
  Tally tally;
  for (int64_t at = 0; at < total; at += kBlock) {
    const std::byte* const data = elements.data() + (at * width);
    const int64_t count = std::min(kBlock, total - at);
    if (NeedsLongDouble(real)) {
      tally.Add(TallyEach<long double>(real, data, count));
    } else {
      tally.Add(IsFloating(real) ? floats.Of(real, data, count)
                                 : TallyEach<double>(real, data, count));
    }
  }
  return tally;
}

void Deviation::Add(const Deviation& other) {
  beyond_tolerance += other.beyond_tolerance;
  absolute = std::max(absolute, other.absolute);
  relative = std::max(relative, other.relative);
  for (const auto& [own, more] : {std::pair(&a, &other.a), std::pair(&b, &other.b)}) {
    own->nans += more->nans;
    own->infinities += more->infinities;
    own->squares += more->squares;
  }
  squared_errors += other.squared_errors;
  products += other.products;
}

bool AreComparable(DType a, DType b) {
  return a == b || (IsComplex(a) == IsComplex(b) && std::max(a, b) < DType::kF4x2);
}

Deviation MeasureDeviation(DType a_type, std::span<const std::byte> a, DType b_type,
                           std::span<const std::byte> b, double atol, double rtol) {
  if (a.empty()) return {};
  if (a_type == b_type && std::memcmp(a.data(), b.data(), a.size()) == 0) {
    const Tally tally = TallyOf(a_type, a);
    const Deviation::Side side{tally.nans, tally.infinities, tally.squares};
    return {.a = side, .b = side, .products = tally.squares};
  }
  const bool is_wide = NeedsLongDouble(RealPart(a_type)) || NeedsLongDouble(RealPart(b_type));
  const auto measure = is_wide ? Measure<long double> : Measure<double>;
  return measure(RealPart(a_type), a, RealPart(b_type), b, atol, rtol);
}

}  // namespace tensorhaul::kernels
