#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "tensorhaul/dtype.h"

// Statistics of runs of elements, which need not be aligned. A complex element counts as its two
// parts.
namespace tensorhaul::kernels {

struct Tally {
  int64_t finite = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  int64_t zeros = 0;
  // These are of the finite values. The square of a double needs the wider range.
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  long double squares = 0;

  void Add(const Tally& other);
};

// Types that pack several values in a byte are tallied by their bytes.
Tally TallyOf(DType dtype, std::span<const std::byte> elements);

struct Deviation {
  struct Side {
    int64_t nans = 0;
    int64_t infinities = 0;
    long double squares = 0;
  };

  int64_t beyond_tolerance = 0;
  double absolute = 0;  // The largest.
  double relative = 0;
  // The sums are over the places where both are finite.
  Side a{};
  Side b{};
  long double squared_errors = 0;
  long double products = 0;

  void Add(const Deviation& other);
};

// Whether MeasureDeviation takes these two.
bool AreComparable(DType a, DType b);

// How far `a` lies from as many elements of `b`. NaN equals NaN, and is infinitely far from
// everything else. Types that pack several values in a byte are compared by their bytes.
Deviation MeasureDeviation(DType a_type, std::span<const std::byte> a, DType b_type,
                           std::span<const std::byte> b, double atol, double rtol);

}  // namespace tensorhaul::kernels
