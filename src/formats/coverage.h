#pragma once

#include <string>

#include "formats/catalog.h"

namespace tensorhaul::formats {

// Turns the pieces that ranks saved of a tensor into chunks that cover it exactly once, or throws
// kCorrupt, naming `path`. Empty pieces are dropped, and of pieces with one box the first is kept.
// If those hold different values, the tensor cannot be read. Takes time n log n.
void MergePieces(StoredTensor& tensor, const std::string& path);

}  // namespace tensorhaul::formats
