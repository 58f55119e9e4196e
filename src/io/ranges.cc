#include "io/ranges.h"

#include <algorithm>

namespace tensorhaul::io {
namespace {

// A disk delivers this much in about the time that it takes to start another read.
constexpr int64_t kDiskGapBytes = int64_t{64} << 10;
// Bytes that are spread over more times their own size are not worth fetching with their gaps.
constexpr int64_t kMostSpread = 16;

Range Bounds(const StridedRange& ranges) {
  const auto& [first, count, stride] = ranges;
  return {first.source, first.offset, ((count - 1) * stride) + first.size};
}

}  // namespace

int64_t AppendMerged(std::vector<Range>& merged, const Range& next, int64_t gap) {
  if (merged.empty() || merged.back().source != next.source ||
      next.offset - merged.back().end() > gap) {
    merged.push_back(next);
    return next.size;
  }
  const int64_t more = std::max<int64_t>(next.end() - merged.back().end(), 0);
  merged.back().size += more;
  return more;
}

void SortRanges(RangeList& wanted) {
  std::ranges::sort(wanted, {}, [](const StridedRange& ranges) {
    return std::pair(reinterpret_cast<uintptr_t>(ranges.first.source), ranges.first.offset);
  });
}

std::vector<Range> MergeRequests(const RangeList& wanted, int64_t most_gap_bytes) {
  RangeList single;
  for (const StridedRange& ranges : wanted) {
    const auto& [first, count, stride] = ranges;
    if (stride - first.size <= first.source->costs().gap_bytes) {
      single.push_back({Bounds(ranges)});
      continue;
    }
    for (int64_t i = 0; i < count && single.size() < kMostRanges; ++i) {
      single.push_back({{first.source, first.offset + (i * stride), first.size}});
    }
  }
  SortRanges(single);
  std::vector<Range> requests;
  for (const StridedRange& range : single) {
    AppendMerged(requests, range.first,
                 std::min(range.first.source->costs().gap_bytes, most_gap_bytes));
  }
  return requests;
}

int64_t RemoteBytes(const RangeList& wanted) {
  int64_t bytes = 0;
  for (const Range& request : MergeRequests(wanted, 0)) {
    if (request.source->costs().is_remote) bytes += request.size;
  }
  return bytes;
}

std::vector<Range> DenseRegions(const RangeList& wanted) {
  std::vector<Range> regions;
  for (const StridedRange& ranges : wanted) {
    const Range bounds = Bounds(ranges);
    const int64_t bytes = ranges.count * ranges.first.size;
    if (bounds.size / kMostSpread > bytes) continue;
    AppendMerged(regions, bounds, std::min(bytes, kDiskGapBytes / kMostSpread) * kMostSpread);
  }
  return regions;
}

}  // namespace tensorhaul::io
