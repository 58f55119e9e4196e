#include "views/held_boxes.h"

#include <algorithm>

#include "catalog/coverage.h"
#include "views/arrange.h"

namespace tensorhaul::views {
namespace {

// The indices at which `part` shows this box of its leaf, as runs; nothing if it shows none of it.
std::optional<Selection> Showing(const Part& part, const Box& box) {
  for (size_t axis = 0; axis < box.shape.size(); ++axis) {
    const int64_t at = part.leaf_origin[axis] - box.origin[axis];
    const bool is_fixed = std::ranges::count(part.leaf_axes, static_cast<int64_t>(axis)) == 0;
    if (is_fixed && (at < 0 || at >= box.shape[axis])) return std::nullopt;
  }
  Selection runs;
  for (size_t d = 0; d < part.spans.size(); ++d) {
    Progression indices = part.spans[d].indices;
    if (const int64_t axis = part.leaf_axes[d]; axis != Part::kNewAxis) {
      const auto shared =
          FindOverlap({part.leaf_origin[axis], indices.count, part.spans[d].leaf_step},
                      {box.origin[axis], box.shape[axis]});
      if (!shared) return std::nullopt;
      indices = indices.At(shared->in_first);
    }
    const int64_t length = indices.step == 1 ? indices.count : 1;
    std::vector<Interval>& own = runs.emplace_back();
    for (int64_t i = 0; i < indices.count; i += length) {
      own.push_back({indices.at(i), indices.at(i) + length});
    }
  }
  return runs;
}

void AddBoxes(const Part& part, const Box& of_leaf, std::vector<Box>& boxes) {
  const std::optional<Selection> runs = Showing(part, of_leaf);
  if (!runs) return;
  const Dims counts = IntervalCounts(*runs);
  Dims index(counts.size(), 0);
  do {
    Box& box = boxes.emplace_back();
    for (size_t d = 0; d < index.size(); ++d) {
      box.origin.push_back((*runs)[d][index[d]].start);
      box.shape.push_back((*runs)[d][index[d]].size());
    }
  } while (Advance(index, counts));
}

bool HasWholeLeaf(const Part& part) {
  if (!part.leaf.stored) return true;
  int64_t elements = 0;
  for (const Chunk& chunk : part.leaf.stored->chunks) elements += ElementCount(chunk.box.shape);
  return elements == ElementCount(part.leaf.shape());
}

}  // namespace

std::vector<Box> HeldBoxes(const LogicalTensor& tensor) {
  if (ElementCount(tensor.shape) == 0) return {};
  if (std::ranges::all_of(tensor.parts, HasWholeLeaf)) return {Box::Whole(tensor.shape)};
  std::vector<Box> boxes;
  for (const Part& part : tensor.parts) {
    if (HasWholeLeaf(part)) {
      AddBoxes(part, Box::Whole(part.leaf.shape()), boxes);
    } else {
      for (const Chunk& chunk : part.leaf.stored->chunks) AddBoxes(part, chunk.box, boxes);
    }
  }
  return boxes;
}

Selection SelectionOf(const Box& box) {
  Selection selection;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    selection.push_back({{box.origin[d], box.origin[d] + box.shape[d]}});
  }
  return selection;
}

LogicalTensor Cropped(LogicalTensor tensor, const Box& box) {
  return Selected(std::move(tensor), SelectionOf(box));
}

}  // namespace tensorhaul::views
