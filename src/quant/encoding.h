#pragma once

#include <array>
#include <optional>
#include <vector>

#include "catalog/catalog.h"
#include "kernels/kernels.h"

namespace tensorhaul::quant {

// The values of the sixteen 4-bit codes.
using CodeTable = std::array<float, kernels::kTableEntries>;

inline constexpr CodeTable kE2m1 = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                    -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

// With a group index, any value may need any group's scale, so all must fit in a tile.
inline constexpr int64_t kMaxIndexedGroups = 4096;

// A grid of small numbers, and how a stored tensor holds them.
struct PackedInts {
  enum class Packing {
    kElements,  // One element each.
    // A stream of bits along the last dimension. If the tensor has one dimension more than the
    // grid, its last two count as one.
    kAlongRows,
    kDownColumns,  // A stream of 32-bit words along the second-last dimension.
  };

  // Not an aggregate, since GCC 12 mishandles exceptions while it builds nested ones.
  PackedInts(StoredPtr stored = {}, Packing packed = Packing::kElements,
             kernels::FieldFormat each = {})
      : tensor(std::move(stored)), packing(packed), format(each) {}

  StoredPtr tensor;
  Packing packing;
  kernels::FieldFormat format;
  // For 4 bits along rows: what the codes stand for, if they are not integers.
  const CodeTable* table = nullptr;
  bool high_nibble_first = false;
  // The writer subtracted one from each field: from whole words, with borrows, if the width
  // divides 32.
  bool less_one = false;
  // For 4 bits: the fields are two's complement. `format.offset` must be 8.
  bool signed_nibbles = false;
};

// How to compute a quantized weight's values in the stored orientation:
//   T(rounding((code - zero) * scale * factor))
// with each operation in float32, unless `formula` says otherwise. The recogniser has checked every
// shape.
struct Encoding {
  // What a scale's element means.
  enum class Scales {
    kNumber,
    // A byte b stands for 2^(b - 127). The references disagree only on 255:
    kExponentOrNan,
    kExponentOrInfinity,
    kExponent,  // 2^128, so that a zero code stays zero.
  };
  enum class Formula {
    kMultiply,  // As above.
    kDivide,    // T(rounding(code / scale))
    kAddBias,   // T(rounding(rounding(code * scale) + bias)), with the biases in `zeros`.
  };
  // Scales that are quantized themselves: table[byte] * scales[index / block] + offset.
  struct Nested {
    StoredPtr table{};
    StoredPtr scales{};
    int64_t block = 1;
    float offset = 0;
  };

  Dims shape{};  // Rank 1 or more.
  PackedInts codes{};

  // A grid of ceil(shape / block), give or take dimensions of size one.
  StoredPtr scales{};
  Scales scale_kind = Scales::kNumber;
  Dims block{};
  // Codes and scales follow the flattened tensor, so blocks of block.back() run across row ends.
  bool flat = false;
  // One for each scale, if it has a tensor.
  PackedInts zeros{};
  // For a matrix: the block of each row or column, by `group_axis`, in place of index / block.
  StoredPtr group_index{};
  size_t group_axis = 0;

  // What is done to the scales first, in this order.
  std::optional<Nested> nested{};
  StoredPtr global_scale{};  // One element, which multiplies or divides each.
  bool global_divides = false;
  bool scales_rounded_to_output = false;

  Formula formula = Formula::kMultiply;
  float factor = 1;
  DType rounding = DType::kF32;
  // For a matrix: a number for each row, which divides its values after `rounding`.
  StoredPtr row_divisors{};

  // Tensors that the recogniser read, or that only travel with the weight.
  std::vector<StoredPtr> others{};

  // The stored tensors that the values are made from, codes first: as owners, and as addresses.
  std::vector<StoredPtr> stored() const;
  std::vector<const StoredTensor*> inputs() const;
  // The shape of the scales, unless `flat`.
  Dims grid() const;
};

}  // namespace tensorhaul::quant
