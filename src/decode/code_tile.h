#pragma once

#include <span>

#include "base/memory.h"
#include "plan/tile_inputs.h"
#include "quant/tables.h"

namespace tensorhaul::decode {

// Values that pass through the L1 cache together.
inline constexpr int64_t kDecodeBatch = 1024;

// Between floating types, where every value has a result.
void CastFloats(DType from, const void* in, DType to, void* out, int64_t count,
                bool non_temporal = false);

// Unpacks a box of codes or zero points. Rows count from the box's first, and columns from the
// start of the whole row.
class CodeTile {
 public:
  // `bytes` are the contents of `layout`, whose box has size one in all but its last two
  // dimensions. Where the kernels need them in another form, that is kept in `scratch`.
  CodeTile(const quant::PackedInts& fields, const plan::PackedBox& layout,
           std::span<const std::byte> bytes, Scratch& scratch);

  // Unless packed down columns: the byte that holds a field.
  const std::byte* At(int64_t row, int64_t column) const {
    return data_ + (row * layout_.row_bytes) + ((column - layout_.first_column) * layout_.bits / 8);
  }

  // Gives the values of up to kDecodeBatch fields. `buffer` needs room for kNibbleGroup more.
  float* Read(int64_t row, int64_t column, int64_t count, float* buffer) const;

 private:
  const quant::PackedInts& fields_;
  const plan::PackedBox& layout_;
  const std::byte* data_;
  quant::FloatPlanes table_{};
};

}  // namespace tensorhaul::decode
