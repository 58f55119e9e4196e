#pragma once

#include <vector>

#include "formats/catalog.h"

namespace tensorhaul::quant {

// How to compute a quantized weight's values: T(f32(code) * f32(scale)), in the stored orientation.
// The recogniser has checked every shape.
struct Description {
  enum class Codes {
    kFloat,  // One element of `codes` each.
    kE2M1,   // Two to a byte along the last dimension, the low nibble first.
  };
  // What a scale's element means.
  enum class Scales {
    kNumber,
    // A byte b stands for 2^(b - 127). The references disagree only on 255:
    kExponentOrNan,
    kExponentOrInfinity,
    kExponent,  // 2^128, so that a zero code stays zero.
  };

  Dims shape{};  // Rank 1 or more.
  Codes code_kind = Codes::kFloat;
  // Has `shape`, but for the last dimension, which counts cells of `cell_size` codes. If it has
  // one dimension more, that holds the bytes of a cell.
  formats::StoredPtr codes{};
  int64_t cell_size = 1;
  Scales scale_kind = Scales::kNumber;
  // A grid of ceil(shape / block), whose trailing dimensions may be left out if they are 1.
  formats::StoredPtr scales{};
  Dims block{};

  // The stored tensors that decoding reads.
  std::vector<const formats::StoredTensor*> inputs() const { return {codes.get(), scales.get()}; }
};

}  // namespace tensorhaul::quant
