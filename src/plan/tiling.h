#pragma once

#include <cstdint>

#include "plan/read_plan.h"

namespace tensorhaul::plan {

// Puts a copy of stored values into file order, merges the dimensions that can be, and chooses
// its tile and read axis.
void TileStored(Copy& copy);

// Chooses a tile that has size one in all but the last two dimensions.
void TileQuantized(Copy& copy);

// Chooses a tile of a computed matrix, as wide as its rank allows.
void TileSum(Copy& copy);

// Cell `index`, in row-major order, of a grid of `cell`-shaped boxes cropped to `shape`.
Box GridCell(const Dims& shape, const Dims& cell, int64_t index);

// Cuts a tensor into slabs: boxes that follow one another in its row-major bytes.
class Slabs {
 public:
  // Each has at most `most_elements`, or one element.
  Slabs(const Dims& shape, int64_t most_elements);

  int64_t count() const { return count_; }
  Box At(int64_t index) const { return GridCell(shape_, slab_, index); }
  // The row-major position of a slab's first element.
  int64_t Start(const Box& slab) const { return Dot(slab.origin, RowMajorStrides(shape_)); }

 private:
  Dims shape_;
  Dims slab_;
  int64_t count_ = 1;
};

inline constexpr int64_t kLongestSlab = int64_t{64} << 20;

// The slab size, within `budget`, at which `tensor` streams well: small enough for the cache,
// unless the files hold it in another order, where larger slabs make for longer reads.
int64_t GoodSlabBytes(const views::LogicalTensor& tensor, int64_t budget);

}  // namespace tensorhaul::plan
