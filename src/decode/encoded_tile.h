#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "plan/tile_inputs.h"

namespace tensorhaul::decode {

// The contents of each box of `inputs`. Those that the weight does not have are empty. Scales that
// are numbers are aligned as floats.
struct EncodedTile {
  const quant::Encoding& weight;
  const plan::TileInputs& inputs;
  std::span<const std::byte> codes{};
  std::span<const std::byte> zeros{};
  std::span<const std::byte> scales{};
  std::span<const int32_t> group_index{};  // After RenumberGroups.
  std::span<const float> row_divisors{};
  std::span<const float> global_scale{};
  std::span<const float> nested_table{};
  std::span<const float> nested_scales{};
};

}  // namespace tensorhaul::decode
