#include "exec/decode/scale_tile.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "quant/tables.h"

namespace tensorhaul::exec {
namespace {

using kernels::BestKernels;
using Scales = quant::Encoding::Scales;

// Plain loads are faster than the gather instructions of many CPUs.
const float* Gather(const float* table, std::span<const int32_t> indices, float* out) {
#pragma GCC unroll 8
  for (size_t i = 0; i < indices.size(); ++i) out[i] = table[indices[i]];
  return out;
}

}  // namespace

bool UsesExponentTables(const quant::Encoding& weight) {
  return weight.codes.table == &quant::kE2m1 && weight.scale_kind != Scales::kNumber;
}

ScaleTile::ScaleTile(const quant::Encoding& weight, const Box& box, DType dtype,
                     const TileContext& context)
    : weight_(weight),
      block_rows_(box.shape.size() > 1 ? weight.block.end()[-2] : 1),
      block_columns_(weight.block.back()),
      lead_rows_(box.shape.size() > 1 ? box.origin.end()[-2] % block_rows_ : 0),
      first_column_(box.origin.back()) {
  const Dims grid = weight.flat ? Dims{ElementCount(weight.scales->shape)} : weight.grid();
  Box cells = box;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    const int64_t size = weight.flat ? block_columns_ : weight.block[d];
    cells.origin[d] = box.origin[d] / size;
    cells.shape[d] = CeilDiv(box.origin[d] + box.shape[d], size) - cells.origin[d];
  }
  if (weight.group_index) FetchGroupIndex(box, cells, context);
  if (weight.row_divisors) {
    row_divisors_.resize(box.shape[0]);
    ReadStoredBox(*weight.row_divisors, {{box.origin[0]}, {box.shape[0]}}, DType::kF32,
                  row_divisors_.data(), context);
  }
  pitch_ = cells.shape.back();
  first_group_ = cells.origin.back();

  const int64_t count = ElementCount(cells.shape);
  const int64_t floats = count * (weight.zeros.tensor ? 2 : 1);
  bytes_ = context.buffers.scales.Get((floats * 4) + count);
  scales_ = reinterpret_cast<float*>(bytes_);
  bytes_ += floats * 4;
  FetchScales(grid, cells, context);
  AdjustScales(count, dtype, context);
  if (weight.zeros.tensor) FetchZeros(grid, cells, context);
}

void ScaleTile::FetchGroupIndex(const Box& box, Box& cells, const TileContext& context) {
  const size_t axis = weight_.group_axis;
  const StoredTensor& index = *weight_.group_index;
  group_index_.resize(box.shape[axis]);
  ReadStoredBox(index, {{box.origin[axis]}, {box.shape[axis]}}, DType::kI32, group_index_.data(),
                context);
  const int64_t groups = CeilDiv(weight_.shape[axis], weight_.block[axis]);
  int32_t lowest = INT32_MAX;
  int32_t highest = 0;
  for (int64_t i = 0; i < box.shape[axis]; ++i) {
    int32_t& group = group_index_[i];
    // compressed-tensors fills an index that it does not use with -1.
    if (group == -1 && axis == 1) {
      group = static_cast<int32_t>((box.origin[axis] + i) / weight_.block[axis]);
    }
    if (group < 0 || group >= groups) {
      Fail(ErrorKind::kCorrupt, index.file(index.name), "{} names group {}, but there are {}",
           Quoted(index.name), group, groups);
    }
    lowest = std::min(lowest, group);
    highest = std::max(highest, group);
  }
  for (int32_t& group : group_index_) group -= lowest;
  cells.origin[axis] = lowest;
  cells.shape[axis] = highest - lowest + 1;
}

void ScaleTile::FetchScales(const Dims& grid, const Box& cells, const TileContext& context) {
  const StoredTensor& stored = *weight_.scales;
  const Box box = BoxWithin(stored, grid, cells);
  if (weight_.scale_kind == Scales::kNumber && !weight_.nested) {
    ReadStoredBox(stored, box, DType::kF32, scales_, context);
    return;
  }
  ReadStoredBox(stored, box, stored.dtype, bytes_, context);
  if (weight_.nested) {
    ExpandNested(cells, context);
  } else if (!UsesExponentTables(weight_)) {
    const auto& values = quant::ExponentValues(weight_.scale_kind);
    std::transform(bytes_, bytes_ + ElementCount(cells.shape), scales_,
                   [&](std::byte exponent) { return values[std::to_integer<size_t>(exponent)]; });
  }
}

void ScaleTile::ExpandNested(const Box& cells, const TileContext& context) {
  const quant::Encoding::Nested& nested = *weight_.nested;
  const int64_t start = cells.origin[0];
  const int64_t count = cells.shape[0];
  std::array<float, 256> table;
  ReadStoredBox(*nested.table, Box::Whole(nested.table->shape), DType::kF32, table.data(), context);
  const int64_t first = start / nested.block;
  std::vector<float> outer(CeilDiv(start + count, nested.block) - first);
  ReadStoredBox(*nested.scales, {{first}, {std::ssize(outer)}}, DType::kF32, outer.data(), context);
  std::transform(bytes_, bytes_ + count, scales_,
                 [&](std::byte code) { return table[std::to_integer<size_t>(code)]; });
  BestKernels().scale(scales_, count, outer.data(),
                      {nested.block - (start % nested.block), nested.block});
  for (float& scale : std::span(scales_, count)) scale += nested.offset;
}

void ScaleTile::AdjustScales(int64_t count, DType dtype, const TileContext& context) {
  if (const StoredPtr& stored = weight_.global_scale) {
    float global = 1;
    ReadStoredBox(*stored, Box::Whole(stored->shape), DType::kF32, &global, context);
    if (weight_.global_divides) {
      for (float& scale : std::span(scales_, count)) scale /= global;
    } else {
      BestKernels().scale(scales_, count, &global, {count, count});
    }
  }
  if (weight_.scales_rounded_to_output && ElementSize(dtype) == 2) {
    std::byte* const rounded = context.buffers.codes.Get(count * 2);
    BestKernels().narrow(dtype, scales_, rounded, count);
    BestKernels().widen(dtype, rounded, scales_, count);
  }
}

void ScaleTile::FetchZeros(const Dims& grid, const Box& cells, const TileContext& context) {
  const int64_t count = ElementCount(cells.shape);
  zeros_ = scales_ + count;
  const CodeTile fields(weight_.zeros, grid, cells, context);
  alignas(64) std::array<float, kDecodeBatch + kernels::kNibbleGroup> buffer;
  for (int64_t row = 0; row < count / pitch_; ++row) {
    for (int64_t i = 0; i < pitch_; i += kDecodeBatch) {
      const int64_t size = std::min(kDecodeBatch, pitch_ - i);
      std::copy_n(fields.Read(row, first_group_ + i, size, buffer.data()), size,
                  zeros_ + (row * pitch_) + i);
    }
  }
}

int64_t ScaleTile::RowFor(int64_t row) const {
  if (!group_index_.empty() && weight_.group_axis == 0) return group_index_[row];
  return block_rows_ == 1 ? row : (lead_rows_ + row) / block_rows_;
}

kernels::Scaling ScaleTile::For(int64_t scale_row, int64_t column, int64_t count,
                                Gathered& gathered) const {
  if (group_index_.empty() || weight_.group_axis == 0) {
    return ForGroups(scale_row, GroupOf(column),
                     {block_columns_ - (column % block_columns_), block_columns_});
  }
  const std::span groups(&group_index_[column - first_column_], count);
  kernels::Scaling scaling = ForGroups(scale_row, 0, {1, 1});
  scaling.scales = Gather(scaling.scales, groups, gathered.data());
  if (zeros_ != nullptr) scaling.zeros = Gather(scaling.zeros, groups, &gathered[kDecodeBatch]);
  return scaling;
}

kernels::Scaling ScaleTile::ForGroups(int64_t scale_row, int64_t group,
                                      kernels::Groups groups) const {
  const int64_t first = (scale_row * pitch_) + group;
  return {scales_ + first, zeros_ != nullptr ? zeros_ + first : nullptr, groups, weight_.factor};
}

}  // namespace tensorhaul::exec
