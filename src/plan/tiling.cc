#include "plan/tiling.h"

#include <algorithm>
#include <numeric>

#include "views/low_rank.h"

namespace tensorhaul::plan {
namespace {

// A tile is read into, and decoded from, the L2 cache.
constexpr int64_t kTileBytes = int64_t{128} << 10;
constexpr int64_t kTransposedTileBytes = int64_t{256} << 10;
// A tile reads through gaps that are too small for any source to skip.
constexpr int64_t kGapBytes = io::ReadCosts().gap_bytes;
// What a transposing tile writes to the destination in one run.
constexpr int64_t kTransposedRunBytes = 256;

void SortAndMerge(Copy& copy) {
  std::vector<size_t> order;
  for (size_t d = 0; d < copy.shape.size(); ++d) {
    if (copy.shape[d] > 1) order.push_back(d);
  }
  std::ranges::sort(order, {}, [&](size_t d) { return std::pair(-copy.strides[d], d); });
  Dims shape;
  Dims strides;
  Dims out_strides;
  for (const size_t d : order) {
    if (!shape.empty() && strides.back() == copy.shape[d] * copy.strides[d] &&
        out_strides.back() == copy.shape[d] * copy.destination_strides[d]) {
      shape.back() *= copy.shape[d];
      strides.back() = copy.strides[d];
      out_strides.back() = copy.destination_strides[d];
    } else {
      shape.push_back(copy.shape[d]);
      strides.push_back(copy.strides[d]);
      out_strides.push_back(copy.destination_strides[d]);
    }
  }
  if (shape.empty()) shape = strides = out_strides = {1};
  copy.shape = std::move(shape);
  copy.strides = std::move(strides);
  copy.destination_strides = std::move(out_strides);
}

// The dimension other than the last that is contiguous in the destination; else the last.
size_t TransposedAxis(const Copy& copy) {
  const size_t last = copy.shape.size() - 1;
  for (size_t d = 0; d < last; ++d) {
    if (copy.destination_strides[d] == 1 && copy.shape[d] > 1) return d;
  }
  return last;
}

bool IsInFileOrder(const views::Part& part) {
  Dims axes = part.leaf_axes;
  std::erase(axes, views::Part::kNewAxis);
  if (!std::ranges::is_sorted(axes)) return false;
  return !part.leaf.stored || std::ranges::all_of(part.leaf.stored->chunks, [&](const auto& chunk) {
    // A chunk that has not been located is not among those to be read.
    return (chunk.is_unlocated() || IsRowMajor(chunk.box.shape, chunk.Known().strides)) &&
           (axes.size() < 2 || chunk.box.shape.back() == part.leaf.shape().back());
  });
}

}  // namespace

void TileStored(Copy& copy) {
  SortAndMerge(copy);
  const size_t rank = copy.shape.size();
  const int64_t width = ElementSize(copy.dtype);
  const int64_t out_width = ElementSize(copy.destination_dtype);
  const size_t across = TransposedAxis(copy);
  const bool transposed = across != rank - 1;
  const int64_t limit =
      (transposed ? kTransposedTileBytes : kTileBytes) / std::max(width, out_width / 2);
  // Room is set aside so that the dimensions inside the transposed one cannot use it all.
  const int64_t reserved =
      transposed ? std::min(copy.shape[across], kTransposedRunBytes / 2 / out_width) : 1;

  copy.tile.assign(rank, 1);
  copy.read_axis = rank;
  int64_t fetched = 1;  // Elements read for the dimensions so far, gaps included.
  int64_t elements = 1;
  for (size_t d = rank; d-- > 0;) {
    const bool inner_whole = d + 1 == rank || copy.tile[d + 1] == copy.shape[d + 1];
    const bool one_read =
        copy.read_axis == d + 1 && inner_whole && (copy.strides[d] - fetched) * width <= kGapBytes;
    const int64_t per_index = one_read ? copy.strides[d] : fetched;
    const int64_t room = d > across ? limit / reserved : limit;
    copy.tile[d] =
        std::clamp<int64_t>(room / std::max({per_index, elements, int64_t{1}}), 1, copy.shape[d]);
    if (one_read) copy.read_axis = d;
    fetched += (copy.tile[d] - 1) * per_index;
    elements *= copy.tile[d];
  }
}

void TileQuantized(Copy& copy) {
  const size_t last = copy.shape.size() - 1;
  const quant::Encoding& weight = *copy.quantized;
  const bool transposed = last > 0 && TransposedAxis(copy) == last - 1;
  const int64_t block_rows = last > 0 && !weight.flat ? weight.block[last - 1] : 1;
  // Codes and scales are both fetched, and either may be the larger.
  const int64_t scale_bits = weight.zeros.tensor ? 64 : 32;
  const int64_t bits =
      std::max(8 * weight.codes.tensor->size_bytes() / ElementCount(weight.shape),
               scale_bits / weight.block[last] / std::min<int64_t>(block_rows, 16));
  const int64_t limit =
      8 * (transposed ? kTransposedTileBytes : kTileBytes) / std::max<int64_t>(bits, 2);
  const int64_t run = kTransposedRunBytes / ElementSize(copy.destination_dtype);
  const int64_t reserved = transposed && !weight.flat ? std::min(copy.shape[last - 1], run) : 1;

  // The scales and zero points of even one row must fit; with a group index, those of all groups.
  constexpr int64_t kMostScales = int64_t{64} << 10;
  const int64_t groups = weight.group_index ? weight.grid()[weight.group_axis] : 1;
  const bool indexed_rows = weight.group_index && weight.group_axis != last;
  const bool indexed_columns = weight.group_index && !indexed_rows;
  const int64_t per_scale = indexed_columns ? 1 : std::min<int64_t>(weight.block[last], 64);
  const int64_t widest =
      std::min(limit / reserved, kMostScales * per_scale / (indexed_rows ? groups : 1));

  copy.tile.assign(last + 1, 1);
  copy.tile[last] = std::clamp<int64_t>(widest / copy.strides[last], 1, copy.shape[last]);
  if (last == 0 || copy.strides[last - 1] != 1) return;
  // A row takes at least one group of codes and one scale, however few columns are wanted.
  const int64_t columns =
      weight.flat ? weight.shape[last] : ((copy.tile[last] - 1) * copy.strides[last]) + 1;
  int64_t rows = limit / std::max<int64_t>(columns, 64);
  if (transposed && !weight.flat) rows = indexed_rows ? std::max(rows / run * run, run) : run;
  if (indexed_columns) rows = std::min(rows, kMostScales / groups);
  copy.tile[last - 1] = std::clamp<int64_t>(rows, 1, copy.shape[last - 1]);
}

void TileSum(Copy& copy) {
  // The sums and the right factor are float32, and both stay in the L2 cache.
  constexpr int64_t kElements = int64_t{128} << 10;
  constexpr int64_t kLeftElements = int64_t{32} << 10;
  const int64_t rank = copy.sum->rank();
  const int64_t widest = kElements / rank;
  copy.tile = {1, std::clamp<int64_t>(widest / copy.strides[1], 1, copy.shape[1])};
  const int64_t columns = ((copy.tile[1] - 1) * copy.strides[1]) + 1;
  const int64_t tallest = std::min(kElements / columns, kLeftElements / rank);
  copy.tile[0] = std::clamp<int64_t>(tallest / copy.strides[0], 1, copy.shape[0]);
}

Box GridCell(const Dims& shape, const Dims& cell, int64_t index) {
  Box box = Box::Whole(shape);
  for (size_t d = shape.size(); d-- > 0;) {
    const int64_t cells = CeilDiv(shape[d], cell[d]);
    box.origin[d] = index % cells * cell[d];
    box.shape[d] = std::min(cell[d], shape[d] - box.origin[d]);
    index /= cells;
  }
  return box;
}

Slabs::Slabs(const Dims& shape, int64_t most_elements) : shape_(shape), slab_(shape.size(), 1) {
  int64_t room = most_elements;
  for (size_t d = shape.size(); d-- > 0;) {
    slab_[d] = std::max<int64_t>(std::min(room, shape[d]), 1);
    room = slab_[d] == shape[d] ? room / shape[d] : 1;
    count_ *= CeilDiv(shape[d], slab_[d]);
  }
}

int64_t GoodSlabBytes(const views::LogicalTensor& tensor, int64_t budget) {
  const bool in_order = std::ranges::all_of(tensor.parts, IsInFileOrder);
  return std::min(budget, in_order ? int64_t{2} << 20 : kLongestSlab);
}

}  // namespace tensorhaul::plan
