#pragma once

#include <vector>

#include "exec/stored_tile.h"
#include "quant/description.h"

namespace tensorhaul::exec {

// Fetches the codes and scales behind a box of a quantized weight, and decodes its rows.
// The box has size one in all but its last two dimensions.
class Decoder {
 public:
  Decoder(const quant::Description& weight, const Box& box, DType dtype,
          const TileContext& context);

  // Writes `count` values of one row. Row and column count from the box's corner.
  void Decode(int64_t row, int64_t column, int64_t count, std::byte* out, bool stream);

 private:
  void FetchCodes(const Box& box, const TileContext& context);
  void FetchScales(const Box& box, const TileContext& context);

  // In these, `column` counts from the start of the whole row, as the scale grid does.
  bool ExpandE4m3(const std::byte* codes, int64_t scale_row, int64_t column, int64_t count,
                  std::byte* out, bool stream);
  void DecodeFloats(const std::byte* codes, int64_t scale_row, int64_t column, int64_t count,
                    std::byte* out, bool stream) const;
  void DecodeNibbles(const std::byte* codes, int64_t scale_row, int64_t column, int64_t count,
                     std::byte* out, bool stream) const;
  void Scale(float* values, int64_t scale_row, int64_t column, int64_t count) const;

  const quant::Description& weight_;
  DType dtype_;
  int64_t first_row_;
  int64_t first_column_;
  int64_t block_rows_;
  int64_t block_columns_;

  const std::byte* codes_ = nullptr;
  int64_t code_row_bytes_ = 0;
  int64_t first_code_column_ = 0;

  // Floats, or for 4-bit codes with exponent scales, the stored bytes.
  const std::byte* scales_ = nullptr;
  int64_t scales_per_row_ = 0;
  int64_t first_scale_column_ = 0;

  // The E4M3 tables of one row of scales; empty if one of those is too extreme for a table.
  std::vector<std::byte> tables_;
  int64_t tables_row_ = -1;
};

// Decodes one tile of a quantized block, and puts it in its destination.
void RunQuantizedTile(const plan::Block& block, const Box& tile, const TileContext& context);

}  // namespace tensorhaul::exec
