#pragma once

#include <array>
#include <span>

#include "decode/code_tile.h"
#include "decode/encoded_tile.h"
#include "decode/workspace.h"

namespace tensorhaul::decode {

// Checks the group index of a tile, and makes it count from the lowest group that it names. Returns
// the groups from that one to the highest.
Interval RenumberGroups(const quant::Encoding& weight, const plan::TileInputs& inputs,
                        std::span<int32_t> group_index);

// The scales and zero points of a tile, ready for use. Rows count from the tile's first, and
// columns from the start of the whole row.
class ScaleTile {
 public:
  // `dtype` is the output's. The results lie in the workspace's `scales`, and its `gathered` is
  // overwritten.
  ScaleTile(const EncodedTile& tile, DType dtype, Workspace& workspace);

  // Which of the tile's rows of scales serves a row of values.
  int64_t RowFor(int64_t row) const;
  // The position in that row of a column's scale, unless the columns have a group index.
  int64_t GroupOf(int64_t column) const { return (column / block_columns_) - first_group_; }

  // For E2M1 codes with exponents for scales there are only the exponents; else only the floats.
  const std::byte* exponents(int64_t scale_row) const { return &tile_.scales[scale_row * pitch_]; }
  std::span<const float> scales(int64_t scale_row) const {
    return {scales_ + (scale_row * pitch_), static_cast<size_t>(pitch_)};
  }

  // What a row's values are divided by at last, or null.
  const float* DivisorOf(int64_t row) const {
    return tile_.row_divisors.empty() ? nullptr : &tile_.row_divisors[row];
  }

  // Room for the scales and zero points of kDecodeBatch columns that have a group index.
  using Gathered = std::array<float, 2 * kDecodeBatch>;

  // For up to kDecodeBatch codes from `column` on.
  kernels::Scaling For(int64_t scale_row, int64_t column, int64_t count, Gathered& gathered) const;
  // For codes that are laid out in `groups`, and take the scales from `group` on.
  kernels::Scaling ForGroups(int64_t scale_row, int64_t group, kernels::Groups groups) const;

 private:
  void MakeScales(DType dtype, std::span<float> scales) const;
  void UnpackZeros(Scratch& scratch, int64_t rows);

  const EncodedTile& tile_;
  const quant::Encoding& weight_;
  int64_t block_rows_;
  int64_t block_columns_;
  int64_t lead_rows_;  // Of the first block, before the tile.
  int64_t first_group_;
  int64_t pitch_;
  float* scales_ = nullptr;
  float* zeros_ = nullptr;  // Null if there are none.
};

// Whether the weight is decoded by looking up its exponent bytes' tables.
bool UsesExponentTables(const quant::Encoding& weight);

}  // namespace tensorhaul::decode
