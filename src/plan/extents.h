#pragma once

#include <cstdint>
#include <vector>

#include "plan/read_plan.h"

namespace tensorhaul::plan {

// A range of a file that is about to be read, perhaps with small gaps.
struct Extent {
  const io::Source* source;
  int64_t offset;
  int64_t size;
};
using Extents = std::vector<Extent>;

// Appends where a tile of a copy lies, merging neighbours. It is an estimate for reading ahead: it
// leaves out scales, and values that lie far apart.
void AddExtents(Extents& extents, const Copy& copy, int64_t tile);

// The same estimate for a box of a tensor.
void AddExtents(Extents& extents, const views::LogicalTensor& tensor, const Box& box);

}  // namespace tensorhaul::plan
