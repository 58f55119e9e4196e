#pragma once

#include "exec/integrity_check.h"
#include "exec/task_loop.h"
#include "plan/read_plan.h"

namespace tensorhaul::exec {

// What running a tile needs besides its copy.
struct TileContext {
  StepContext step;
  IntegrityCheck& integrity;
  bool non_temporal = false;  // The destination is too large to stay in the cache, so bypass it.
  bool fresh_memory = false;
  bool may_move_window = true;
};

// Gets the bytes of one tile from the task's batch, and has them decoded into the destination.
void RunTile(const plan::Copy& copy, const Box& tile, const TileContext& context);

// Runs the plan of one of a tile's inputs, whose destination is to stay in the cache.
void RunIntoBuffer(const plan::Plan& plan, const TileContext& context, bool may_move_window);

// Where the bytes that a plan would copy already lie in order, or null. If that is in the batch's
// window, it holds until that moves.
const std::byte* FindWhole(const plan::Plan& plan, const TileContext& context);

}  // namespace tensorhaul::exec
