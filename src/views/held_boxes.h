#pragma once

#include <vector>

#include "tensorhaul/sharding.h"
#include "views/logical.h"

namespace tensorhaul::views {

// For a tensor over stored ones of which one rank has only some chunks: the boxes that those chunks
// fill. None is empty, and they do not overlap.
std::vector<Box> HeldBoxes(const LogicalTensor& tensor);

Selection SelectionOf(const Box& box);

// One box of a tensor, as a tensor.
LogicalTensor Cropped(LogicalTensor tensor, const Box& box);

}  // namespace tensorhaul::views
