#pragma once

#include <cstdint>

#include "io/ranges.h"
#include "plan/read_plan.h"

namespace tensorhaul::plan {

// Appends the bytes that some tiles of a copy need. For stored values they are exact. For a
// quantized weight they are the codes, scales and so on of whole boxes, with the scales of all
// groups if it has a group index.
void AddRanges(io::RangeList& ranges, const Copy& copy, const Interval& tiles);

// The same for a box of a tensor.
void AddRanges(io::RangeList& ranges, const views::LogicalTensor& tensor, const Box& box);

}  // namespace tensorhaul::plan
