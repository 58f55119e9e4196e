#include "base/dims.h"

#include <algorithm>

namespace tensorhaul {

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box both = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    both.origin[d] = std::max(a.origin[d], b.origin[d]);
    both.shape[d] = std::min(a.origin[d] + a.shape[d], b.origin[d] + b.shape[d]) - both.origin[d];
    if (both.shape[d] <= 0) return std::nullopt;
  }
  return both;
}

int64_t ElementCount(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Dims RowMajorStrides(const Dims& shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    strides[d] = stride;
    stride *= std::max<int64_t>(shape[d], 1);
  }
  return strides;
}

std::optional<int64_t> CheckedByteCount(const Dims& shape, int64_t element_size) {
  if (shape.size() > kMaxRank) return std::nullopt;
  int64_t bytes = element_size;
  bool empty = false;
  for (const int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      return std::nullopt;
    }
  }
  if (bytes >= int64_t{1} << 60) return std::nullopt;
  return empty ? 0 : bytes;
}

int64_t StridedExtent(const Dims& shape, const Dims& strides) {
  int64_t extent = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 0) return 0;
    extent += (shape[d] - 1) * strides[d];
  }
  return extent;
}

bool IsRowMajor(const Dims& shape, const Dims& strides) {
  int64_t expected = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] > 1 && strides[d] != expected) return ElementCount(shape) == 0;
    expected *= shape[d];
  }
  return true;
}

bool Advance(Dims& index, const Dims& shape) {
  for (size_t d = index.size(); d-- > 0;) {
    if (++index[d] < shape[d]) return true;
    index[d] = 0;
  }
  return false;
}

int64_t Dot(const Dims& index, const Dims& strides) {
  int64_t sum = 0;
  for (size_t d = 0; d < index.size(); ++d) sum += index[d] * strides[d];
  return sum;
}

std::string FormatDims(const Dims& dims) {
  std::string out = "[";
  for (const int64_t size : dims) {
    if (out.size() > 1) out += ", ";
    out += std::to_string(size);
  }
  return out + "]";
}

}  // namespace tensorhaul
