#pragma once

#include <cstdint>
#include <vector>

#include "io/source.h"

namespace tensorhaul::io {

// `count` ranges like `first`, which start `stride` bytes apart.
struct StridedRange {
  Range first;
  int64_t count = 1;
  int64_t stride = 0;
};
using RangeList = std::vector<StridedRange>;

// A list need not be longer. What it leaves out is still read, but not as part of a batch.
inline constexpr size_t kMostRanges = size_t{1} << 16;

// Appends `next`, or extends the last range if `next` starts at most `gap` bytes after it. Ranges
// must come in order. Returns the bytes that the list has grown by.
int64_t AppendMerged(std::vector<Range>& merged, const Range& next, int64_t gap);

// Orders a list by source and offset.
void SortRanges(RangeList& wanted);

// The requests that deliver a sorted list most cheaply, by each source's costs. They read through
// no gap of more than `most_gap_bytes`.
std::vector<Range> MergeRequests(const RangeList& wanted, int64_t most_gap_bytes = INT64_MAX);

// The bytes of remote sources that a list needs, without the gaps between its entries.
int64_t RemoteBytes(const RangeList& wanted);

// The parts of the files that a sorted list uses much of, and that are worth having whole in the
// page cache.
std::vector<Range> DenseRegions(const RangeList& wanted);

}  // namespace tensorhaul::io
