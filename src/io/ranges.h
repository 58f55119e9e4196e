#pragma once

#include <cstdint>
#include <vector>

#include "io/source.h"

namespace tensorhaul::io {

// Bytes of a source that follow one another.
struct Range {
  const Source* source = nullptr;
  int64_t offset = 0;
  int64_t size = 0;

  int64_t end() const { return offset + size; }
  bool Contains(const Range& inner) const {
    return source == inner.source && offset <= inner.offset && inner.end() <= end();
  }
};

// `count` ranges like `first`, which start `stride` bytes apart.
struct StridedRange {
  Range first;
  int64_t count = 1;
  int64_t stride = 0;
};
using RangeList = std::vector<StridedRange>;

// A list need not be longer. What it leaves out is still read, but not as part of a batch.
inline constexpr size_t kMostRanges = size_t{1} << 16;

// Orders a list by source and offset.
void SortRanges(RangeList& wanted);

// The requests that deliver a sorted list most cheaply, by each source's costs.
std::vector<Range> MergeRequests(const RangeList& wanted);

// The parts of the files that a sorted list uses much of, and that are worth having whole in the
// page cache.
std::vector<Range> DenseRegions(const RangeList& wanted);

}  // namespace tensorhaul::io
