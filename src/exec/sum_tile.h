#pragma once

#include "exec/tile.h"

namespace tensorhaul::exec {

// RunTile for a copy of a computed matrix. `out` is where the tile's first value goes.
void RunSumTile(const plan::Copy& copy, const Box& tile, std::byte* out,
                const TileContext& context);

}  // namespace tensorhaul::exec
