#include "decode/scale_tile.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/fail.h"
#include "quant/tables.h"

namespace tensorhaul::decode {
namespace {

using kernels::BestKernels;
using quant::Encoding;

// Plain loads are faster than the gather instructions of many CPUs.
const float* Gather(const float* table, std::span<const int32_t> indices, float* out) {
#pragma GCC unroll 8
  for (size_t i = 0; i < indices.size(); ++i) out[i] = table[indices[i]];
  return out;
}

}  // namespace

bool UsesExponentTables(const quant::Encoding& weight) {
  return weight.codes.table == &quant::kE2m1 && weight.scale_kind != Encoding::Scales::kNumber;
}

Interval RenumberGroups(const Encoding& weight, const plan::TileInputs& inputs,
                        std::span<int32_t> group_index) {
  const size_t axis = weight.group_axis;
  const int64_t groups = inputs.cells.shape[axis];
  int64_t position = inputs.values.origin[axis];
  int32_t lowest = INT32_MAX;
  int32_t highest = 0;
  for (int32_t& group : group_index) {
    // compressed-tensors fills an index that it does not use with -1.
    if (group == -1 && axis == 1) group = static_cast<int32_t>(position / weight.block[axis]);
    if (group < 0 || group >= groups) {
      const StoredTensor& index = *weight.group_index;
      Fail(ErrorKind::kCorrupt, index.file(index.name), "{} names group {}, but there are {}",
           Quoted(index.name), group, groups);
    }
    lowest = std::min(lowest, group);
    highest = std::max(highest, group);
    ++position;
  }
  for (int32_t& group : group_index) group -= lowest;
  return {lowest, highest + 1};
}

ScaleTile::ScaleTile(const EncodedTile& tile, DType dtype, Workspace& workspace)
    : tile_(tile),
      weight_(tile.weight),
      block_rows_(tile.inputs.values.shape.size() > 1 ? weight_.block.end()[-2] : 1),
      block_columns_(weight_.block.back()),
      lead_rows_(block_rows_ > 1 ? tile.inputs.values.origin.end()[-2] % block_rows_ : 0),
      first_group_(tile.inputs.cells.origin.back()),
      pitch_(tile.inputs.cells.shape.back()) {
  if (UsesExponentTables(weight_)) return;
  const int64_t count = ElementCount(tile.inputs.cells.shape);
  const bool has_zeros = weight_.zeros.tensor != nullptr;
  scales_ = reinterpret_cast<float*>(workspace.scales.Get(count * (has_zeros ? 8 : 4)));
  MakeScales(dtype, std::span(scales_, count));
  if (!has_zeros) return;
  zeros_ = scales_ + count;
  UnpackZeros(workspace.gathered, count / pitch_);
}

void ScaleTile::MakeScales(DType dtype, std::span<float> scales) const {
  const int64_t count = std::ssize(scales);
  const auto look_up = [&](std::span<const float> table) {
    std::ranges::transform(tile_.scales, scales.begin(),
                           [&](std::byte code) { return table[std::to_integer<size_t>(code)]; });
  };
  if (const auto& nested = weight_.nested) {
    look_up(tile_.nested_table);
    BestKernels().scale(scales.data(), count, tile_.nested_scales.data(),
                        {nested->block - (first_group_ % nested->block), nested->block});
    for (float& scale : scales) scale += nested->offset;
  } else if (weight_.scale_kind != Encoding::Scales::kNumber) {
    look_up(quant::ExponentValues(weight_.scale_kind));
  } else {
    std::memcpy(scales.data(), tile_.scales.data(), scales.size_bytes());
  }
  for (const float global : tile_.global_scale) {
    if (weight_.global_divides) {
      for (float& scale : scales) scale /= global;
    } else {
      BestKernels().scale(scales.data(), count, &global, {count, count});
    }
  }
  if (!weight_.scales_rounded_to_output || ElementSize(dtype) != 2) return;
  std::array<std::byte, 2 * kDecodeBatch> rounded;
  for (int64_t i = 0; i < count; i += kDecodeBatch) {
    const int64_t size = std::min(kDecodeBatch, count - i);
    BestKernels().narrow(dtype, &scales[i], rounded.data(), size);
    BestKernels().widen(dtype, rounded.data(), &scales[i], size);
  }
}

void ScaleTile::UnpackZeros(Scratch& scratch, int64_t rows) {
  const CodeTile fields(weight_.zeros, tile_.inputs.zeros, tile_.zeros, scratch);
  alignas(64) std::array<float, kDecodeBatch + kernels::kNibbleGroup> buffer;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < pitch_; i += kDecodeBatch) {
      const int64_t size = std::min(kDecodeBatch, pitch_ - i);
      std::copy_n(fields.Read(row, first_group_ + i, size, buffer.data()), size,
                  zeros_ + (row * pitch_) + i);
    }
  }
}

int64_t ScaleTile::RowFor(int64_t row) const {
  if (!tile_.group_index.empty() && weight_.group_axis == 0) return tile_.group_index[row];
  return block_rows_ == 1 ? row : (lead_rows_ + row) / block_rows_;
}

kernels::Scaling ScaleTile::For(int64_t scale_row, int64_t column, int64_t count,
                                Gathered& gathered) const {
  if (tile_.group_index.empty() || weight_.group_axis == 0) {
    return ForGroups(scale_row, GroupOf(column),
                     {block_columns_ - (column % block_columns_), block_columns_});
  }
  const auto groups = tile_.group_index.subspan(column - tile_.inputs.values.origin.back(), count);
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

}  // namespace tensorhaul::decode
