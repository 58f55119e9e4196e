#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/dims.h"

namespace tensorhaul {

// Finds which of many boxes meet a region, without looking at them all.
class BoxIndex {
 public:
  // There is at least one box, and all have one rank.
  explicit BoxIndex(std::span<const Box> boxes);

  // Positions in the constructor's list.
  std::vector<size_t> Meeting(const Box& region) const;

 private:
  // A binary tree in preorder. A node with `end` just past itself is a leaf.
  struct Node {
    Box bounds;
    size_t box;
    size_t end;
  };

  void Build(std::span<const Box> boxes, std::span<size_t> members);

  std::vector<Node> nodes_;
};

}  // namespace tensorhaul
