#pragma once

#include <array>

#include "plan/read_plan.h"

namespace tensorhaul::plan {

// A box of a stored tensor, to be read as `dtype` in row-major order. The tensor may be null.
struct StoredBox {
  const StoredTensor* tensor = nullptr;
  Box box{};
  DType dtype = DType::kU8;

  int64_t bytes() const {
    return tensor != nullptr ? ElementCount(box.shape) * ElementSize(dtype) : 0;
  }
};

// The stored elements that hold a box of codes or zero points, and where the fields lie in them.
struct PackedBox {
  StoredBox stored{};
  int64_t bits = 0;
  // Packed rows start at the multiple of kNibbleGroup at or before the box's first column.
  int64_t first_column = 0;
  int64_t first_bit = 0;  // Of the first row, in words that are packed down columns.
  int64_t row_bytes = 0;
};

// All that a box of a quantized weight is decoded from.
struct TileInputs {
  TileInputs(const quant::Encoding& weight, const Box& box);

  // With a group index, `cells` at first spans all groups. This keeps just those in `groups`.
  void KeepGroups(const quant::Encoding& weight, const Interval& groups);

  std::array<const StoredBox*, 8> all() const {
    return {&codes.stored, &zeros.stored, &scales,       &group_index,
            &row_divisors, &global_scale, &nested_table, &nested_scales};
  }

  // The box; for flat blocks, all from its first element to its last, as one row.
  Box values;
  Box cells;  // Of the grid of scales.
  PackedBox codes;
  PackedBox zeros{};
  StoredBox scales{};  // As float32 if they are plain numbers, else as stored.
  StoredBox group_index{};
  StoredBox row_divisors{};
  StoredBox global_scale{};
  StoredBox nested_table{};
  StoredBox nested_scales{};

 private:
  void LocateCells(const quant::Encoding& weight);
};

// The smallest box of a quantized copy's weight that holds a box of the copy.
Box WeightBox(const Copy& copy, const Box& box);

}  // namespace tensorhaul::plan
