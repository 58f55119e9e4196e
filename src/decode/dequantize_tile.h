#pragma once

#include "decode/encoded_tile.h"
#include "decode/workspace.h"

namespace tensorhaul::decode {

// Decodes a tile of a copy of a quantized weight into its destination `out`.
void DequantizeTile(const plan::Copy& copy, const Dims& shape, const EncodedTile& encoded,
                    std::byte* out, bool non_temporal, Workspace& workspace);

}  // namespace tensorhaul::decode
