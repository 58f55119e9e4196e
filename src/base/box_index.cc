#include "base/box_index.h"

#include <algorithm>
#include <numeric>

namespace tensorhaul {

BoxIndex::BoxIndex(std::span<const Box> boxes) {
  std::vector<size_t> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) -> const Dims& { return boxes[i].origin; });
  nodes_.reserve(2 * boxes.size());
  Build(boxes, order);
}

void BoxIndex::Build(std::span<const Box> boxes, std::span<size_t> members) {
  const size_t self = nodes_.size();
  nodes_.push_back({boxes[members[0]], members[0], 0});
  if (members.size() > 1) {
    Build(boxes, members.first(members.size() / 2));
    const size_t second = nodes_.size();
    Build(boxes, members.subspan(members.size() / 2));
    const Box& a = nodes_[self + 1].bounds;
    const Box& b = nodes_[second].bounds;
    Box& bounds = nodes_[self].bounds;
    for (size_t d = 0; d < bounds.shape.size(); ++d) {
      bounds.origin[d] = std::min(a.origin[d], b.origin[d]);
      bounds.shape[d] =
          std::max(a.origin[d] + a.shape[d], b.origin[d] + b.shape[d]) - bounds.origin[d];
    }
  }
  nodes_[self].end = nodes_.size();
}

std::vector<size_t> BoxIndex::Meeting(const Box& region) const {
  std::vector<size_t> found;
  for (size_t at = 0; at < nodes_.size();) {
    const Node& node = nodes_[at];
    const bool meets = Intersect(node.bounds, region).has_value();
    if (meets && node.end == at + 1) found.push_back(node.box);
    at = meets ? at + 1 : node.end;
  }
  return found;
}

}  // namespace tensorhaul
