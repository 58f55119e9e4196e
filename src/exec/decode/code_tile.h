#pragma once

#include "exec/decode/copy_tile.h"
#include "quant/tables.h"

namespace tensorhaul::exec {

// Values that pass through the L1 cache together.
inline constexpr int64_t kDecodeBatch = 1024;

// Between floating types, where every value has a result.
void CastFloats(DType from, const void* in, DType to, void* out, int64_t count,
                bool non_temporal = false);

// A box of a grid of shape `grid`, in a tensor that differs from it by dimensions of size one.
Box BoxWithin(const StoredTensor& tensor, const Dims& grid, const Box& box);

// The stored bytes behind a box of codes or zero points. They lie in the thread's `codes` buffer
// or in a mapped range, so only the latest of these objects is valid. Rows count from the box's
// first, and columns from the start of the whole row.
class CodeTile {
 public:
  // The box has size one in all but its last two dimensions.
  CodeTile(const quant::PackedInts& fields, const Dims& grid, const Box& box,
           const TileContext& context);

  // Unless packed down columns: the byte that holds a field. Packed rows are there from the
  // multiple of kNibbleGroup at or before the box's first column.
  const std::byte* At(int64_t row, int64_t column) const {
    return data_ + (row * row_bytes_) + ((column - first_column_) * bits_ / 8);
  }

  // Gives the values of up to kDecodeBatch fields. `buffer` needs room for kNibbleGroup more.
  float* Read(int64_t row, int64_t column, int64_t count, float* buffer) const;

 private:
  Box LocateStream(const Box& box);
  Box LocateWords(const Box& box);

  const quant::PackedInts& fields_;
  int64_t bits_;
  int64_t first_column_;
  int64_t first_bit_ = 0;  // Of the first row, in words that are packed down columns.
  int64_t row_bytes_ = 0;
  const std::byte* data_ = nullptr;
  quant::FloatPlanes table_{};
};

}  // namespace tensorhaul::exec
