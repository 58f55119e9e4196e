#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensorhaul/tensor.h"

namespace tensorhaul {

inline constexpr size_t kMaxRank = 64;

// For non-negative `a` and positive `b`.
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a / b) + (a % b != 0 ? 1 : 0); }

// A rectangular region of a tensor.
struct Box {
  Dims origin;
  Dims shape;

  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }
  bool operator==(const Box&) const = default;
};

// Nothing if the boxes, of one rank, share no element.
std::optional<Box> Intersect(const Box& a, const Box& b);

// For shapes that are known to be valid.
int64_t ElementCount(const Dims& shape);
Dims RowMajorStrides(const Dims& shape);

// For shapes from outside: nothing if a dimension is negative, the rank is above kMaxRank, or the
// product (with zeros counted as ones, so that strides are safe too) is 2^60 or more.
std::optional<int64_t> CheckedByteCount(const Dims& shape, int64_t element_size);

// Elements from the first of a strided tensor to one past its last; 0 if it is empty.
int64_t StridedExtent(const Dims& shape, const Dims& strides);

// Whether the strides are row-major, ignoring those of dimensions of size one.
bool IsRowMajor(const Dims& shape, const Dims& strides);

// Steps `index` to the next position in row-major order. Returns false after the last.
bool Advance(Dims& index, const Dims& shape);

int64_t Dot(const Dims& index, const Dims& strides);

// "[2, 3]"
std::string FormatDims(const Dims& dims);

}  // namespace tensorhaul
