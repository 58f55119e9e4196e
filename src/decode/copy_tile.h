#pragma once

#include "decode/workspace.h"
#include "plan/read_plan.h"

namespace tensorhaul::decode {

// A tile's stored elements, somewhere in memory.
struct Elements {
  const std::byte* data;
  Dims strides;
};

// Puts a tile of a copy of stored values in its destination `out`, cast and transposed as the copy
// says. Returns how many values overflowed.
int64_t CopyTile(const plan::Copy& copy, const Dims& shape, Elements elements, std::byte* out,
                 bool non_temporal, Workspace& workspace);

}  // namespace tensorhaul::decode
