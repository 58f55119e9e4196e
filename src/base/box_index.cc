#include "base/box_index.h"

#include <algorithm>
#include <numeric>

namespace tensorhaul {

BoxIndex::BoxIndex(std::span<const Box> boxes) : rank_(boxes[0].shape.size()) {
  std::vector<size_t> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) -> const Dims& { return boxes[i].origin; });
  nodes_.reserve(2 * boxes.size());
  bounds_.reserve(2 * boxes.size() * rank_);
  Build(boxes, order);
}

void BoxIndex::Build(std::span<const Box> boxes, std::span<size_t> members) {
  const size_t self = nodes_.size();
  nodes_.push_back({members[0], 0});
  const Box& box = boxes[members[0]];
  for (size_t d = 0; d < rank_; ++d)
    bounds_.emplace_back(box.origin[d], box.origin[d] + box.shape[d]);
  if (members.size() > 1) {
    Build(boxes, members.first(members.size() / 2));
    const size_t second = nodes_.size();
    Build(boxes, members.subspan(members.size() / 2));
    for (size_t d = 0; d < rank_; ++d) {
      const auto& a = bounds_[((self + 1) * rank_) + d];
      const auto& b = bounds_[(second * rank_) + d];
      bounds_[(self * rank_) + d] = {std::min(a.first, b.first), std::max(a.second, b.second)};
    }
  }
  nodes_[self].end = nodes_.size();
}

std::vector<size_t> BoxIndex::Meeting(const Box& region) const {
  std::vector<size_t> found;
  for (size_t at = 0; at < nodes_.size();) {
    const Node& node = nodes_[at];
    bool meets = true;
    for (size_t d = 0; d < rank_ && meets; ++d) {
      const auto [start, stop] = bounds_[(at * rank_) + d];
      meets =
          std::max(start, region.origin[d]) < std::min(stop, region.origin[d] + region.shape[d]);
    }
    if (meets && node.end == at + 1) found.push_back(node.box);
    at = meets ? at + 1 : node.end;
  }
  return found;
}

}  // namespace tensorhaul
