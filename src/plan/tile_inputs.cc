#include "plan/tile_inputs.h"

namespace tensorhaul::plan {
namespace {

using Packing = quant::PackedInts::Packing;

// A box of a grid of shape `grid`, in a tensor that differs from it by dimensions of size one.
Box BoxWithin(const StoredTensor& tensor, const Dims& grid, const Box& box) {
  Box stored = Box::Whole(tensor.shape);
  for (size_t d = 0, g = 0; d < tensor.shape.size(); ++d) {
    if (tensor.shape[d] == 1) continue;
    while (grid[g] == 1) ++g;
    stored.origin[d] = box.origin[g];
    stored.shape[d] = box.shape[g++];
  }
  return stored;
}

PackedBox LocateStream(const StoredTensor& tensor, int64_t bits, Box box) {
  const bool has_cells = tensor.shape.size() > box.shape.size();
  const int64_t cell_bytes = ElementSize(tensor.dtype) * (has_cells ? tensor.shape.back() : 1);
  const int64_t end = box.origin.back() + box.shape.back();
  const int64_t first_column = box.origin.back() - (box.origin.back() % kernels::kNibbleGroup);
  box.origin.back() = first_column / 8 * bits / cell_bytes;
  box.shape.back() = CeilDiv(end * bits, 8 * cell_bytes) - box.origin.back();
  const int64_t row_bytes = box.shape.back() * cell_bytes;
  if (has_cells) {
    box.origin.push_back(0);
    box.shape.push_back(tensor.shape.back());
  }
  return {{&tensor, std::move(box), tensor.dtype}, bits, first_column, 0, row_bytes};
}

PackedBox LocateWords(const StoredTensor& tensor, int64_t bits, Box box) {
  const int64_t start = box.origin.end()[-2] * bits;
  const int64_t first_column = box.origin.back();
  const int64_t row_bytes = box.shape.back() * 4;
  box.origin.end()[-2] = start / 32;
  box.shape.end()[-2] = CeilDiv((start % 32) + (box.shape.end()[-2] * bits), 32);
  return {{&tensor, std::move(box), tensor.dtype}, bits, first_column, start % 32, row_bytes};
}

PackedBox LocateFields(const quant::PackedInts& fields, const Dims& grid, const Box& box) {
  const StoredTensor& tensor = *fields.tensor;
  if (fields.packing == Packing::kAlongRows) return LocateStream(tensor, fields.format.bits, box);
  if (fields.packing == Packing::kDownColumns) return LocateWords(tensor, fields.format.bits, box);
  const int64_t width = ElementSize(tensor.dtype);
  return {{&tensor, BoxWithin(tensor, grid, box), tensor.dtype},
          8 * width,
          box.origin.back(),
          0,
          box.shape.back() * width};
}

Box DecodedBox(const quant::Encoding& weight, const Box& box) {
  if (!weight.flat) return box;
  const Dims strides = RowMajorStrides(weight.shape);
  return {{Dot(box.origin, strides)}, {StridedExtent(box.shape, strides)}};
}

StoredBox AllAsFloats(const StoredPtr& tensor) {
  return {tensor.get(), Box::Whole(tensor->shape), DType::kF32};
}

}  // namespace

TileInputs::TileInputs(const quant::Encoding& weight, const Box& box)
    : values(DecodedBox(weight, box)),
      cells(values),
      codes(LocateFields(weight.codes, weight.shape, values)) {
  for (size_t d = 0; d < values.shape.size(); ++d) {
    const int64_t size = weight.flat ? weight.block.back() : weight.block[d];
    cells.origin[d] = values.origin[d] / size;
    cells.shape[d] = CeilDiv(values.origin[d] + values.shape[d], size) - cells.origin[d];
  }
  const auto along = [&](size_t axis) { return Box{{values.origin[axis]}, {values.shape[axis]}}; };
  if (weight.group_index) {
    const size_t axis = weight.group_axis;
    group_index = {weight.group_index.get(), along(axis), DType::kI32};
    cells.origin[axis] = 0;
    cells.shape[axis] = CeilDiv(weight.shape[axis], weight.block[axis]);
  }
  if (weight.row_divisors) row_divisors = {weight.row_divisors.get(), along(0), DType::kF32};
  if (weight.global_scale) global_scale = AllAsFloats(weight.global_scale);
  if (const auto& nested = weight.nested) {
    const int64_t first = cells.origin[0] / nested->block;
    const int64_t end = CeilDiv(cells.origin[0] + cells.shape[0], nested->block);
    nested_table = AllAsFloats(nested->table);
    nested_scales = {nested->scales.get(), {{first}, {end - first}}, DType::kF32};
  }
  LocateCells(weight);
}

void TileInputs::KeepGroups(const quant::Encoding& weight, const Interval& groups) {
  cells.origin[weight.group_axis] = groups.start;
  cells.shape[weight.group_axis] = groups.size();
  LocateCells(weight);
}

void TileInputs::LocateCells(const quant::Encoding& weight) {
  const StoredTensor& stored = *weight.scales;
  const Dims grid = weight.flat ? Dims{ElementCount(stored.shape)} : weight.grid();
  const bool are_numbers = weight.scale_kind == quant::Encoding::Scales::kNumber && !weight.nested;
  scales = {&stored, BoxWithin(stored, grid, cells), are_numbers ? DType::kF32 : stored.dtype};
  if (weight.zeros.tensor) zeros = LocateFields(weight.zeros, grid, cells);
}

Box WeightBox(const Copy& copy, const Box& box) {
  Box bounds = box;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    bounds.origin[d] = copy.origin[d] + (box.origin[d] * copy.strides[d]);
    bounds.shape[d] = ((box.shape[d] - 1) * copy.strides[d]) + 1;
  }
  return bounds;
}

}  // namespace tensorhaul::plan
