#pragma once

#include <cstdint>
#include <vector>

#include "tensorhaul/export.h"
#include "tensorhaul/tensor.h"

namespace tensorhaul {

// The indices start, start + step, ... below stop. The step is positive.
struct Interval {
  int64_t start = 0;
  int64_t stop = 0;
  int64_t step = 1;

  int64_t size() const { return stop > start ? ((stop - start - 1) / step) + 1 : 0; }
  bool operator==(const Interval&) const = default;
};

// For each dimension, the intervals to take, joined in the order given.
using Selection = std::vector<std::vector<Interval>>;

TENSORHAUL_API Selection SelectAll(const Dims& shape);
TENSORHAUL_API Dims SelectedShape(const Selection& selection);

// How one mesh dimension divides a tensor. Negative tensor dimensions count from the end.
struct Placement {
  enum class Kind { kReplicate, kShard, kStridedShard };

  static Placement Replicate() { return {}; }
  static Placement Shard(int64_t dim) { return {Kind::kShard, dim, 1}; }
  static Placement StridedShard(int64_t dim, int64_t split_factor) {
    return {Kind::kStridedShard, dim, split_factor};
  }
  bool operator==(const Placement&) const = default;

  Kind kind = Kind::kReplicate;
  int64_t dim = 0;
  int64_t split_factor = 1;
};

// One rank's part of a tensor, by the rules of torch's DTensor. Ranks are row-major over the mesh.
class TENSORHAUL_API Sharding {
 public:
  // Throws unless there is one placement per mesh dimension and the rank lies in the mesh.
  Sharding(Dims mesh, std::vector<Placement> placements, int64_t rank);

  const Dims& mesh() const { return mesh_; }
  const std::vector<Placement>& placements() const { return placements_; }
  int64_t rank() const { return rank_; }

  // Sorted, non-empty, non-adjacent intervals; none for a dimension of which the rank has nothing.
  Selection Intervals(const Dims& shape) const;

 private:
  Dims mesh_;
  std::vector<Placement> placements_;
  int64_t rank_;
};

}  // namespace tensorhaul
