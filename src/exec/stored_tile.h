#pragma once

#include "exec/audit.h"
#include "exec/job.h"
#include "exec/windows.h"
#include "plan/plan.h"

namespace tensorhaul::exec {

// What running a tile needs besides its block.
struct TileContext {
  Worker& worker;
  Audit& audit;
  bool stream = false;  // The destination is too large to stay in the cache, so bypass it.
  bool fresh_memory = false;
  Windows* windows = nullptr;
};

// Reads one tile of a block of stored values, and puts it in its destination.
void RunStoredTile(const plan::Block& block, const Box& tile, const TileContext& context);

// Where the bytes that a plan would copy already lie in order, or null. If that is in one of the
// context's windows, it holds until their next use.
const std::byte* FindWhole(const plan::Plan& plan, const TileContext& context);

// Reads a box of a stored tensor into row-major memory, on this thread.
void ReadStoredBox(const formats::StoredTensor& tensor, const Box& box, DType dtype, void* out,
                   const TileContext& context);

}  // namespace tensorhaul::exec
