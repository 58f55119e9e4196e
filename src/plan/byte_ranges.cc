#include "plan/byte_ranges.h"

#include <algorithm>

#include "plan/tile_inputs.h"

namespace tensorhaul::plan {
namespace {

// Rows that are at most this far apart are listed with those between them.
constexpr int64_t kNearRows = 4;

void AddStoredRanges(io::RangeList& ranges, const Copy& copy, const Box& box) {
  const int64_t width = ElementSize(copy.dtype);
  const int64_t offset = copy.offset + (Dot(box.origin, copy.strides) * width);
  io::StridedRange rows{{copy.chunk->source.get(), offset, width}};
  size_t outer = box.shape.size();
  for (; outer > 0 && rows.count == 1; --outer) {
    const int64_t count = box.shape[outer - 1];
    const int64_t stride = copy.strides[outer - 1] * width;
    if (count == 1 || stride <= rows.first.size) {
      rows.first.size += (count - 1) * stride;
    } else {
      rows.count = count;
      rows.stride = stride;
    }
  }
  Dims index(outer, 0);
  do {
    rows.first.offset = offset + (Dot(index, copy.strides) * width);
    ranges.push_back(rows);
  } while (ranges.size() < io::kMostRanges && Advance(index, box.shape));
}

void AddQuantizedRanges(io::RangeList& ranges, const Copy& copy, const Box& box) {
  const TileInputs inputs(*copy.quantized, WeightBox(copy, box));
  for (const StoredBox* input : inputs.all()) {
    if (input->tensor == nullptr) continue;
    for (const Copy& part : PlanWithoutDestination(*input->tensor, input->box)) {
      AddStoredRanges(ranges, part, Box::Whole(part.shape));
    }
  }
}

void AddSumRanges(io::RangeList& ranges, const Copy& copy, const Box& box) {
  for (const auto& [input, part] : InputsOf(*copy.sum, WeightBox(copy, box))) {
    AddRanges(ranges, *input, part);
  }
}

// Whether neighbouring tiles along a dimension can be listed as one box.
bool CanJoin(const Copy& copy, size_t d) {
  const size_t after = copy.shape.size() - 1 - d;
  return copy.chunk != nullptr || after == 0 || copy.strides[d] <= (after == 1 ? kNearRows : 1);
}

}  // namespace

void AddRanges(io::RangeList& ranges, const Copy& copy, const Interval& tiles) {
  if (copy.is_late) {
    if (const auto all = copy.chunk->locator->Enclosing(*copy.chunk)) ranges.push_back({*all});
    return;
  }
  for (int64_t first = tiles.start; first < tiles.stop && ranges.size() < io::kMostRanges;) {
    Box box = copy.Tile(first);
    int64_t joined = 1;
    for (size_t d = box.shape.size(); d-- > 0;) {
      if (!CanJoin(copy, d)) break;
      const int64_t along = CeilDiv(copy.shape[d], copy.tile[d]);
      const int64_t count =
          std::min(along - (box.origin[d] / copy.tile[d]), (tiles.stop - first) / joined);
      box.shape[d] = std::min(count * copy.tile[d], copy.shape[d] - box.origin[d]);
      joined *= count;
      if (count < along) break;
    }
    if (copy.sum != nullptr) {
      AddSumRanges(ranges, copy, box);
    } else {
      (copy.quantized != nullptr ? AddQuantizedRanges : AddStoredRanges)(ranges, copy, box);
    }
    first += joined;
  }
}

void AddRanges(io::RangeList& ranges, const views::LogicalTensor& tensor, const Box& box) {
  PlanInPieces(tensor, box, tensor.dtype, nullptr, [&](const Plan& plan) {
    for (const Copy& copy : plan) AddRanges(ranges, copy, {0, copy.TileCount()});
    return ranges.size() < io::kMostRanges;
  });
}

}  // namespace tensorhaul::plan
