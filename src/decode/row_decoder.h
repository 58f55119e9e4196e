#pragma once

#include <vector>

#include "decode/scale_tile.h"

namespace tensorhaul::decode {

// Decodes the rows of a tile, which has size one in all but its last two dimensions.
class RowDecoder {
 public:
  RowDecoder(const EncodedTile& tile, DType dtype, Workspace& workspace);

  // Writes `count` values of one row. Row and column count from the tile's corner.
  void Decode(int64_t row, int64_t column, int64_t count, std::byte* out, bool non_temporal);

 private:
  // Part of a row. Its column counts from the start of the whole row, as the scale grid does.
  struct Run {
    int64_t row;
    int64_t scale_row;
    int64_t column;
    int64_t count;
    std::byte* out;
    bool non_temporal;
  };

  // The general way, which defines the bits.
  void Compute(const Run& run) const;
  // The fast paths.
  bool ExpandE4m3(const Run& run);
  void LookUpNibbles(Run run) const;
  void MakeGroupTables(int64_t scale_row, int64_t group, int64_t count, std::byte* tables) const;

  // Scales up to kDecodeBatch codes, and rounds as the scheme does and then to the output's type.
  void Finish(const float* codes, int64_t count, const kernels::Scaling& scaling, std::byte* out,
              bool non_temporal) const;
  // The same for the formulas that one call of the kernel does not cover. `divisor` may be null.
  void FinishInSteps(const float* codes, int64_t count, const kernels::Scaling& scaling,
                     const float* divisor, std::byte* out, bool non_temporal) const;

  const quant::Encoding& weight_;
  DType dtype_;
  int64_t first_column_;
  ScaleTile scales_;
  CodeTile codes_;
  bool expands_e4m3_;
  bool looks_up_nibbles_;

  // The values of the sixteen 4-bit codes, repeated for as many groups as a batch can have.
  std::vector<float> all_codes_;

  // The E4M3 tables of one row of scales; empty if one of those is too extreme for a table.
  std::vector<std::byte> tables_;
  int64_t tables_row_ = -1;
};

}  // namespace tensorhaul::decode
