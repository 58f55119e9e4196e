#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/dims.h"

namespace tensorhaul::plan {

// One rank's copy of a piece. The number is the rank's own, and tied tensors share it.
struct Replica {
  int32_t rank = 0;
  int32_t number = 0;
};

// A box of a tensor, or a value that is stored whole, and the ranks that hold it.
struct Piece {
  Box box{};
  int64_t bytes = 0;
  std::vector<Replica> replicas{};  // By rank.
  Replica writer{};
};

// Chooses each piece's writer among its replicas, so that the ranks write about as much as each
// other. A copy that is written for one tensor also serves those that are tied to it.
void ChooseWriters(std::vector<Piece*> pieces, int64_t ranks);

}  // namespace tensorhaul::plan
