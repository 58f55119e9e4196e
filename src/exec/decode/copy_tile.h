#pragma once

#include "exec/integrity_check.h"
#include "exec/job.h"
#include "exec/mapped_range_cache.h"
#include "plan/read_plan.h"

namespace tensorhaul::exec {

// What running a tile needs besides its copy.
struct TileContext {
  TileBuffers& buffers;
  IntegrityCheck& integrity;
  bool non_temporal = false;  // The destination is too large to stay in the cache, so bypass it.
  bool fresh_memory = false;
  MappedRangeCache* mapped_ranges = nullptr;
};

// Reads one tile of a copy of stored values, and puts it in its destination.
void RunStoredTile(const plan::Copy& copy, const Box& tile, const TileContext& context);

// Where the bytes that a plan would copy already lie in order, or null. If that is in one of the
// context's mapped ranges, it holds until their next use.
const std::byte* FindWhole(const plan::Plan& plan, const TileContext& context);

// Reads a box of a stored tensor into row-major memory, on this thread.
void ReadStoredBox(const StoredTensor& tensor, const Box& box, DType dtype, void* out,
                   const TileContext& context);

}  // namespace tensorhaul::exec
