#include "decode/dequantize_tile.h"

#include <algorithm>
#include <array>

#include "decode/row_decoder.h"
#include "kernels/kernels.h"
#include "kernels/strided.h"

namespace tensorhaul::decode {
namespace {

// The rows that are transposed together.
constexpr int64_t kBandRows = 128;

bool AreModerate(std::span<const std::byte> exponents) {
  uint8_t lowest = UINT8_MAX;
  uint8_t highest = 0;
  for (const std::byte exponent : exponents) {
    lowest = std::min(lowest, std::to_integer<uint8_t>(exponent));
    highest = std::max(highest, std::to_integer<uint8_t>(exponent));
  }
  return lowest >= kernels::kLowestE2m1Exponent && highest <= kernels::kHighestE2m1Exponent;
}

bool CanTransposeCodes(const plan::Copy& copy, const EncodedTile& encoded) {
  const quant::Encoding& weight = encoded.weight;
  const Box& box = encoded.inputs.values;
  return UsesExponentTables(weight) && copy.destination_dtype == DType::kBF16 &&
         box.shape.size() > 1 && weight.block.end()[-2] == 1 && copy.strides.back() == 1 &&
         copy.destination_strides.end()[-2] == 1 &&
         box.origin.back() % kernels::kNibbleGroup == 0 &&
         box.shape.back() % kernels::kNibbleGroup == 0 && AreModerate(encoded.scales);
}

// Transposes MXFP4 while it is still codes, which are a quarter of the bytes.
void ExpandTransposedCodes(const EncodedTile& encoded, kernels::Rows out, bool non_temporal) {
  constexpr int64_t kGroupBytes = kernels::kNibbleGroup / 2;
  constexpr int64_t kGroups = 4;  // A cache line of codes.
  const kernels::Kernels& kernels = kernels::BestKernels();
  const int64_t rows = encoded.inputs.values.shape.end()[-2];
  const int64_t groups = encoded.inputs.cells.shape.back();
  const int64_t row_bytes = encoded.inputs.codes.row_bytes;
  alignas(64) std::array<std::byte, kGroups * kGroupBytes * kBandRows> codes;
  alignas(64) std::array<std::byte, kGroups * kBandRows> exponents;
  for (int64_t top = 0; top < rows; top += kBandRows) {
    const int64_t height = std::min(kBandRows, rows - top);
    for (int64_t first = 0; first < groups; first += kGroups) {
      const int64_t count = std::min(kGroups, groups - first);
      kernels.transpose({&encoded.codes[(top * row_bytes) + (first * kGroupBytes)], row_bytes},
                        {codes.data(), kBandRows}, height, count * kGroupBytes, 1);
      kernels.transpose({&encoded.scales[(top * groups) + first], groups},
                        {exponents.data(), kBandRows}, height, count, 1);
      for (int64_t pair = 0; pair < count * kGroupBytes; ++pair) {
        const int64_t column = 2 * ((first * kGroupBytes) + pair);
        kernels.expand_e2m1(&codes[pair * kBandRows], &exponents[pair / kGroupBytes * kBandRows],
                            height, {out.data + (column * out.stride) + (2 * top), out.stride},
                            non_temporal);
      }
    }
  }
}

}  // namespace

void DequantizeTile(const plan::Copy& copy, const Dims& shape, const EncodedTile& encoded,
                    std::byte* out, bool non_temporal, Workspace& workspace) {
  const size_t last = shape.size() - 1;
  const int64_t step = copy.strides[last];
  const int64_t width = ElementSize(copy.destination_dtype);
  const int64_t rows = last > 0 ? shape[last - 1] : 1;
  const int64_t columns = shape[last];
  const Dims strides = {last > 0 ? copy.destination_strides[last - 1] : 0,
                        copy.destination_strides[last]};
  const bool is_in_order = step == 1 && strides[1] == 1;
  if (!is_in_order && CanTransposeCodes(copy, encoded)) {
    ExpandTransposedCodes(encoded, {out, strides[1] * width}, non_temporal);
    return;
  }
  RowDecoder decoder(encoded, copy.destination_dtype, workspace);
  if (is_in_order) {
    for (int64_t r = 0; r < rows; ++r) {
      decoder.Decode(r, 0, columns, out + (r * strides[0] * width), non_temporal);
    }
    return;
  }
  // Panels are small enough to stay in the cache between decoding and scattering.
  constexpr int64_t kPanelBytes = int64_t{128} << 10;
  const int64_t band = std::min(rows, kBandRows);
  const int64_t panel = std::max<int64_t>(kPanelBytes / width / band / step, 1);
  for (int64_t c = 0; c < columns; c += panel) {
    const int64_t wanted = std::min(panel, columns - c);
    const int64_t decoded = ((wanted - 1) * step) + 1;
    // The padding keeps the rows of a wide panel from sharing cache sets.
    const int64_t pitch = decoded + (decoded >= 128 ? 64 / width : 0);
    std::byte* const values = workspace.values.Get(band * pitch * width);
    for (int64_t top = 0; top < rows; top += band) {
      const int64_t height = std::min(band, rows - top);
      for (int64_t r = 0; r < height; ++r) {
        decoder.Decode(top + r, c * step, decoded, values + (r * pitch * width), false);
      }
      kernels::CopyStrided({height, wanted}, width, values, {pitch, step},
                           out + (((top * strides[0]) + (c * strides[1])) * width), strides,
                           non_temporal);
    }
  }
}

}  // namespace tensorhaul::decode
