#pragma once

#include <cstdint>
#include <vector>

#include "plan/tile_inputs.h"

namespace tensorhaul::plan {

// A box of a quantized tensor that is made of equal blocks, each of which is its codes times one
// scale. That is simple enough to leave to a device.
struct EncodedBox {
  Box box;  // Of the logical tensor.
  // The logical dimensions in the order of the codes, and the size of a block along each.
  Dims order;
  Dims block;
  const quant::Encoding* weight;
  StoredBox codes;
  StoredBox scales;
};

// Cuts a tensor into boxes of at most `most_bytes` elements, whose codes and scales take at most
// `most_bytes` too. Returns none unless that gives all of its values as `dtype`.
std::vector<EncodedBox> CutIntoEncodedBoxes(const views::LogicalTensor& tensor, DType dtype,
                                            int64_t most_bytes);

}  // namespace tensorhaul::plan
