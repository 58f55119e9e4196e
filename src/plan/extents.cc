#include "plan/extents.h"

#include <algorithm>
#include <cmath>

namespace tensorhaul::plan {
namespace {

// A disk delivers this much in about the time that it takes to start another read.
constexpr int64_t kGapBytes = int64_t{64} << 10;
// A tile that is spread over more times its own bytes is not worth fetching whole.
constexpr int64_t kMostSpread = 16;
// Planning a box of fewer a second time would cost more than fetching it saves.
constexpr int64_t kFewElements = 8192;

void Append(Extents& extents, const Extent& extent, int64_t wanted_bytes) {
  if (extent.size / kMostSpread > wanted_bytes || extent.source->memory() != nullptr) return;
  if (!extents.empty()) {
    Extent& last = extents.back();
    const int64_t start = std::min(last.offset, extent.offset);
    const int64_t size = std::max(last.offset + last.size, extent.offset + extent.size) - start;
    if (last.source == extent.source && size <= last.size + extent.size + kGapBytes) {
      last = {last.source, start, size};
      return;
    }
  }
  extents.push_back(extent);
}

void AddStored(Extents& extents, const Copy& copy, const Box& tile) {
  const int64_t width = ElementSize(copy.dtype);
  Append(extents,
         {copy.chunk->source.get(), copy.offset + (Dot(tile.origin, copy.strides) * width),
          StridedExtent(tile.shape, copy.strides) * width},
         ElementCount(tile.shape) * width);
}

// However they are packed, codes lie in about the order of their values.
void AddQuantized(Extents& extents, const Copy& copy, const Box& tile) {
  const quant::Encoding& weight = *copy.quantized;
  const StoredTensor& codes = *weight.codes.tensor;
  if (codes.chunks.size() != 1) return;
  const Chunk& chunk = codes.chunks[0].Located();
  if (!IsRowMajor(chunk.box.shape, chunk.strides)) return;
  int64_t first = 0;
  int64_t last = 0;
  for (size_t d = 0; d < weight.shape.size(); ++d) {
    const int64_t start = copy.origin[d] + (tile.origin[d] * copy.strides[d]);
    first = (first * weight.shape[d]) + start;
    last = (last * weight.shape[d]) + start + ((tile.shape[d] - 1) * copy.strides[d]);
  }
  const auto byte_of = [&](int64_t element) {
    return std::llround(static_cast<double>(element) /
                        static_cast<double>(ElementCount(weight.shape)) *
                        static_cast<double>(codes.size_bytes()));
  };
  const int64_t size = byte_of(last + 1) - byte_of(first);
  if (size == 0) return;
  Append(extents, {chunk.source.get(), chunk.offset + byte_of(first), size},
         byte_of(ElementCount(tile.shape)));
}

}  // namespace

void AddExtents(Extents& extents, const Copy& copy, int64_t tile) {
  (copy.quantized != nullptr ? AddQuantized : AddStored)(extents, copy, copy.Tile(tile));
}

void AddExtents(Extents& extents, const views::LogicalTensor& tensor, const Box& box) {
  if (ElementCount(box.shape) < kFewElements) return;
  for (const Copy& copy : PlanWithoutDestination(tensor, box)) {
    for (int64_t i = 0, count = copy.TileCount(); i < count; ++i) AddExtents(extents, copy, i);
  }
}

}  // namespace tensorhaul::plan
