#include "tensorhaul/sharding.h"

#include <algorithm>

#include "base/dims.h"
#include "base/fail.h"

namespace tensorhaul {
namespace {

using Intervals = std::vector<Interval>;

// One mesh dimension's cut of one tensor dimension.
struct Cut {
  int64_t ranks;
  int64_t coordinate;
  int64_t groups;  // The split factor; 1 for a plain shard.
  bool strided;
};

int64_t Count(const Intervals& intervals) {
  int64_t count = 0;
  for (const Interval& interval : intervals) count += interval.size();
  return count;
}

// Piece `index` of `range` chunked into `pieces`: each has ceil(size / pieces), while they last.
Interval Piece(const Interval& range, int64_t pieces, int64_t index) {
  const int64_t size = CeilDiv(range.size(), pieces);
  const int64_t start = std::min(range.stop, range.start + (index * size));
  return {start, std::min(range.stop, start + size)};
}

Intervals Apply(const Intervals& current, const Cut& cut) {
  Intervals result;
  const Interval all{0, Count(current)};
  auto from = current.begin();
  int64_t passed = 0;  // Positions before `from`.
  for (int64_t g = 0; g < cut.groups; ++g) {
    const Interval group = Piece(all, cut.groups, g);
    if (group.size() == 0) break;
    for (Interval wanted = Piece(group, cut.ranks, cut.coordinate); wanted.size() > 0;) {
      while (wanted.start >= passed + from->size()) passed += (from++)->size();
      const int64_t start = from->start + wanted.start - passed;
      const int64_t length = std::min(wanted.size(), from->stop - start);
      if (result.empty() || result.back().stop != start) result.push_back({start, start});
      result.back().stop += length;
      wanted.start += length;
    }
  }
  return result;
}

// FSDP over tensor parallelism is spelled as a strided shard whose split factor is the number of
// ranks in the later cuts, but what the ranks hold is: the later cuts first, then a plain shard.
void ReorderFsdpOverTp(std::vector<Cut>& cuts) {
  if (cuts.size() == 2 && cuts[0].strided && !cuts[1].strided && cuts[0].groups == cuts[1].ranks) {
    cuts[0].groups = 1;
    std::swap(cuts[0], cuts[1]);
  }
}

}  // namespace

Selection SelectAll(const Dims& shape) {
  Selection selection;
  selection.reserve(shape.size());
  for (const int64_t size : shape) selection.push_back({{0, size}});
  return selection;
}

Dims SelectedShape(const Selection& selection) {
  Dims shape;
  shape.reserve(selection.size());
  for (const auto& intervals : selection) {
    if (std::ranges::any_of(intervals,
                            [](const Interval& i) { return i.step < 1 || i.start < 0; })) {
      Fail(ErrorKind::kInvalidArgument, "",
           "an interval needs a start of 0 or more and a step of 1 or more");
    }
    shape.push_back(Count(intervals));
  }
  return shape;
}

Sharding::Sharding(Dims mesh, std::vector<Placement> placements, int64_t rank)
    : mesh_(std::move(mesh)), placements_(std::move(placements)), rank_(rank) {
  const int64_t ranks = CheckedByteCount(mesh_, 1).value_or(0);
  if (ranks == 0) {
    Fail(ErrorKind::kInvalidArgument, "", "mesh {} must have positive sizes", FormatDims(mesh_));
  }
  if (placements_.size() != mesh_.size()) {
    Fail(ErrorKind::kInvalidArgument, "", "mesh {} needs one placement per dimension, but has {}",
         FormatDims(mesh_), placements_.size());
  }
  if (rank < 0 || rank >= ranks) {
    Fail(ErrorKind::kInvalidArgument, "", "rank {} is outside mesh {}", rank, FormatDims(mesh_));
  }
  for (const Placement& placement : placements_) {
    if (placement.split_factor < 1) {
      Fail(ErrorKind::kInvalidArgument, "", "split factor {} must be positive",
           placement.split_factor);
    }
  }
}

Selection Sharding::Intervals(const Dims& shape) const {
  if (!CheckedByteCount(shape, 1)) {
    Fail(ErrorKind::kInvalidArgument, "", "{} is not a valid shape", FormatDims(shape));
  }
  const int64_t dimensions = std::ssize(shape);
  std::vector<std::vector<Cut>> cuts(shape.size());
  int64_t inner_ranks = ElementCount(mesh_);
  for (size_t m = 0; m < mesh_.size(); ++m) {
    inner_ranks /= mesh_[m];
    const Placement& placement = placements_[m];
    if (placement.kind == Placement::Kind::kReplicate) continue;
    if (placement.dim < -dimensions || placement.dim >= dimensions) {
      Fail(ErrorKind::kInvalidArgument, "", "cannot shard dimension {} of shape {}", placement.dim,
           FormatDims(shape));
    }
    const bool strided = placement.kind == Placement::Kind::kStridedShard;
    cuts[(placement.dim + dimensions) % dimensions].push_back(
        {mesh_[m], rank_ / inner_ranks % mesh_[m], strided ? placement.split_factor : 1, strided});
  }
  Selection selection(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 0) selection[d] = {{0, shape[d]}};
    ReorderFsdpOverTp(cuts[d]);
    for (const Cut& cut : cuts[d]) selection[d] = Apply(selection[d], cut);
  }
  return selection;
}

}  // namespace tensorhaul
