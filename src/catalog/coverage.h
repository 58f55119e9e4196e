#pragma once

#include <string>

#include "catalog/catalog.h"
#include "tensorhaul/sharding.h"

namespace tensorhaul {

// How many intervals each dimension has.
Dims IntervalCounts(const Selection& selection);

// Adds a piece for each choice of one interval per dimension. `local` holds them side by side, and
// is not empty. The caller bounds their number.
void AddPieces(StoredTensor& tensor, const Chunk& local, const Selection& selection);

// Throws kCorrupt, naming `path`, unless the tensor's chunks cover it exactly once. They lie within
// it, and only their boxes count.
void CheckTiling(const StoredTensor& tensor, const std::string& path);

// When copies of a piece are compared. Unless they have checksums, that means reading them.
enum class Compare { kWhenRead, kNow };

// Turns the pieces that ranks saved of a tensor into chunks that cover it exactly once, or throws
// kCorrupt, naming `path`. Empty pieces are dropped, and of pieces with one box the first is kept.
// If those hold different values, the tensor cannot be read. Takes time n log n.
void MergePieces(StoredTensor& tensor, const std::string& path,
                 Compare compare = Compare::kWhenRead);

}  // namespace tensorhaul
