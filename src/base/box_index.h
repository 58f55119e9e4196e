#pragma once

#include <cstddef>
#include <span>
#include <utility>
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
    size_t box;
    size_t end;
  };

  void Build(std::span<const Box> boxes, std::span<size_t> members);

  size_t rank_;
  std::vector<Node> nodes_;
  // Where each node's boxes start and stop, for each dimension in turn.
  std::vector<std::pair<int64_t, int64_t>> bounds_;
};

}  // namespace tensorhaul
