#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tensorhaul/dtype.h"

// Statistics of runs of elements, which need not be aligned. A complex element counts as its two
// parts.
namespace tensorhaul::kernels {

int64_t CountNans(DType dtype, std::span<const std::byte> elements);

struct Deviation {
  bool any = false;
  int64_t beyond_tolerance = 0;
  double absolute = 0;  // The largest.
  double relative = 0;

  void Add(const Deviation& other);
};

// Whether MeasureDeviation takes these two.
bool AreComparable(DType a, DType b);

// How far `a` lies from as many elements of `b`. NaN equals NaN, and is infinitely far from
// everything else. Types that pack several values in a byte are compared by their bytes.
Deviation MeasureDeviation(DType a_type, std::span<const std::byte> a, DType b_type,
                           std::span<const std::byte> b, double atol, double rtol);

}  // namespace tensorhaul::kernels
