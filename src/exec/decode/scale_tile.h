#pragma once

#include <array>
#include <span>
#include <vector>

#include "exec/decode/code_tile.h"

namespace tensorhaul::exec {

// The scales and zero points behind a box of a quantized weight, ready for use. They lie in the
// thread's `scales` buffer. Rows count from the box's first, and columns from the start of the
// whole row.
class ScaleTile {
 public:
  // `box` has size one in all but its last two dimensions; for flat blocks it has rank 1. `dtype`
  // is the output's. Overwrites the thread's `codes` buffer.
  ScaleTile(const quant::Encoding& weight, const Box& box, DType dtype, const TileContext& context);

  // Which of the fetched rows of scales serves a row of values.
  int64_t RowFor(int64_t row) const;
  // The position in that row of a column's scale, unless the columns have a group index.
  int64_t GroupOf(int64_t column) const { return (column / block_columns_) - first_group_; }

  // For E2M1 codes with exponents for scales there are only the exponents; else only the floats.
  const std::byte* exponents(int64_t scale_row) const { return bytes_ + (scale_row * pitch_); }
  std::span<const float> scales(int64_t scale_row) const {
    return {scales_ + (scale_row * pitch_), static_cast<size_t>(pitch_)};
  }

  // What a row's values are divided by at last, or null.
  const float* DivisorOf(int64_t row) const {
    return row_divisors_.empty() ? nullptr : &row_divisors_[row];
  }

  // Room for the scales and zero points of kDecodeBatch columns that have a group index.
  using Gathered = std::array<float, 2 * kDecodeBatch>;

  // For up to kDecodeBatch codes from `column` on.
  kernels::Scaling For(int64_t scale_row, int64_t column, int64_t count, Gathered& gathered) const;
  // For codes that are laid out in `groups`, and take the scales from `group` on.
  kernels::Scaling ForGroups(int64_t scale_row, int64_t group, kernels::Groups groups) const;

 private:
  void FetchGroupIndex(const Box& box, Box& cells, const TileContext& context);
  void FetchScales(const Dims& grid, const Box& cells, const TileContext& context);
  void ExpandNested(const Box& cells, const TileContext& context);
  void AdjustScales(int64_t count, DType dtype, const TileContext& context);
  void FetchZeros(const Dims& grid, const Box& cells, const TileContext& context);

  const quant::Encoding& weight_;
  int64_t block_rows_;
  int64_t block_columns_;
  int64_t lead_rows_;  // Of the first block, before the box.
  int64_t first_column_;
  int64_t first_group_ = 0;
  int64_t pitch_ = 0;

  std::vector<int32_t> group_index_;  // Of the box's rows or columns, from its lowest group.
  std::vector<float> row_divisors_;
  float* scales_ = nullptr;
  float* zeros_ = nullptr;  // Null if there are none.
  std::byte* bytes_ = nullptr;
};

// Whether the weight is decoded by looking up its exponent bytes' tables.
bool UsesExponentTables(const quant::Encoding& weight);

}  // namespace tensorhaul::exec
