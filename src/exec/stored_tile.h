#pragma once

#include "exec/audit.h"
#include "exec/job.h"
#include "plan/plan.h"

namespace tensorhaul::exec {

// What running a tile needs besides its block.
struct TileContext {
  Worker& worker;
  Audit& audit;
  bool stream;  // The destination is too large to stay in the cache, so bypass it.
};

// Reads one tile of a block of stored values, and puts it in its destination.
void RunStoredTile(const plan::Block& block, const Box& tile, const TileContext& context);

// Reads a box of a stored tensor into row-major memory, on this thread.
void ReadStoredBox(const formats::StoredTensor& tensor, const Box& box, DType dtype, void* out,
                   const TileContext& context);

}  // namespace tensorhaul::exec
