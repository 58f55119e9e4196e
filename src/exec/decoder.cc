#include "exec/decoder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "kernels/cast.h"
#include "kernels/kernels.h"
#include "kernels/strided.h"
#include "quant/tables.h"

namespace tensorhaul::exec {
namespace {

using kernels::BestKernels;
using kernels::kNibbleGroup;
using kernels::kTableEntries;
using Codes = quant::Description::Codes;
using Scales = quant::Description::Scales;

constexpr int64_t kBatch = 1024;  // Values that pass through the L1 cache together.

// Between floating types, where every value has a result.
void CastFloats(DType from, const void* in, DType to, void* out, int64_t count, bool stream) {
  std::ignore = kernels::Cast(from, static_cast<const std::byte*>(in), to,
                              static_cast<std::byte*>(out), count, stream);
}

kernels::Groups GroupsFrom(int64_t column, int64_t size) { return {size - (column % size), size}; }

}  // namespace

Decoder::Decoder(const quant::Description& weight, const Box& box, DType dtype,
                 const TileContext& context)
    : weight_(weight),
      dtype_(dtype),
      first_row_(box.shape.size() > 1 ? box.origin.end()[-2] : 0),
      first_column_(box.origin.back()),
      block_rows_(box.shape.size() > 1 ? weight.block.end()[-2] : 1),
      block_columns_(weight.block.back()) {
  // Packed codes are decoded from the start of their group.
  Box aligned = box;
  const int64_t lead = weight.code_kind == Codes::kE2M1 ? first_column_ % kNibbleGroup : 0;
  aligned.origin.back() -= lead;
  aligned.shape.back() += lead;
  FetchCodes(aligned, context);
  FetchScales(aligned, context);
}

void Decoder::FetchCodes(const Box& box, const TileContext& context) {
  const formats::StoredTensor& codes = *weight_.codes;
  Box cells = box;
  cells.origin.back() /= weight_.cell_size;
  cells.shape.back() = CeilDiv(box.shape.back(), weight_.cell_size);
  code_row_bytes_ = cells.shape.back() * ElementSize(codes.dtype);
  if (codes.shape.size() > box.shape.size()) {
    cells.origin.push_back(0);
    cells.shape.push_back(codes.shape.back());
    code_row_bytes_ *= codes.shape.back();
  }
  first_code_column_ = box.origin.back();
  std::byte* const buffer =
      context.worker.codes.Get(ElementCount(cells.shape) * ElementSize(codes.dtype));
  ReadStoredBox(codes, cells, codes.dtype, buffer, context);
  codes_ = buffer;
}

void Decoder::FetchScales(const Box& box, const TileContext& context) {
  const formats::StoredTensor& scales = *weight_.scales;
  Box grid = box;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    grid.origin[d] = box.origin[d] / weight_.block[d];
    grid.shape[d] = CeilDiv(box.origin[d] + box.shape[d], weight_.block[d]) - grid.origin[d];
  }
  scales_per_row_ = grid.shape.back();
  first_scale_column_ = grid.origin.back();
  grid.origin.resize(scales.shape.size(), 0);
  grid.shape.resize(scales.shape.size(), 1);

  const int64_t count = ElementCount(grid.shape);
  std::byte* const floats = context.worker.scales.Get(count * 5);
  std::byte* const exponents = floats + (count * 4);
  scales_ = floats;
  if (weight_.scale_kind == Scales::kNumber) {
    ReadStoredBox(scales, grid, DType::kF32, floats, context);
    return;
  }
  ReadStoredBox(scales, grid, scales.dtype, exponents, context);
  if (weight_.code_kind == Codes::kE2M1) {
    scales_ = exponents;
    return;
  }
  const auto& values = quant::ExponentValues(weight_.scale_kind);
  std::transform(exponents, exponents + count, reinterpret_cast<float*>(floats),
                 [&](std::byte exponent) { return values[std::to_integer<size_t>(exponent)]; });
}

void Decoder::Decode(int64_t row, int64_t column, int64_t count, std::byte* out, bool stream) {
  const std::byte* const codes = codes_ + (row * code_row_bytes_);
  const int64_t scale_row =
      block_rows_ == 1 ? row : ((first_row_ % block_rows_) + row) / block_rows_;
  column += first_column_;
  if (weight_.code_kind == Codes::kE2M1) {
    DecodeNibbles(codes, scale_row, column, count, out, stream);
  } else if (!ExpandE4m3(codes, scale_row, column, count, out, stream)) {
    DecodeFloats(codes, scale_row, column, count, out, stream);
  }
}

void Decoder::Scale(float* values, int64_t scale_row, int64_t column, int64_t count) const {
  const auto* const scales = reinterpret_cast<const float*>(scales_) +
                             (scale_row * scales_per_row_) + (column / block_columns_) -
                             first_scale_column_;
  BestKernels().scale(values, count, scales, GroupsFrom(column, block_columns_));
}

bool Decoder::ExpandE4m3(const std::byte* codes, int64_t scale_row, int64_t column, int64_t count,
                         std::byte* out, bool stream) {
  // A table must serve many codes to repay its making.
  if (weight_.codes->dtype != DType::kF8E4M3 || dtype_ != DType::kBF16 || block_columns_ < 32 ||
      std::min(block_rows_, int64_t{256}) * std::min(block_columns_, int64_t{256}) < 256) {
    return false;
  }
  if (tables_row_ != scale_row) {
    tables_row_ = scale_row;
    const auto* const scales = reinterpret_cast<const float*>(scales_);
    quant::MakeE4m3Tables(std::span(scales + (scale_row * scales_per_row_), scales_per_row_),
                          tables_);
  }
  if (tables_.empty()) return false;
  const int64_t table = (column / block_columns_) - first_scale_column_;
  return BestKernels().expand_e4m3(codes + (column - first_code_column_), count,
                                   &tables_[table * 2 * kTableEntries],
                                   GroupsFrom(column, block_columns_), out, stream);
}

void Decoder::DecodeFloats(const std::byte* codes, int64_t scale_row, int64_t column, int64_t count,
                           std::byte* out, bool stream) const {
  const DType code_type = weight_.codes->dtype;
  codes += (column - first_code_column_) * ElementSize(code_type);
  alignas(64) std::array<float, kBatch> values;
  for (int64_t i = 0; i < count; i += kBatch) {
    const int64_t size = std::min(kBatch, count - i);
    CastFloats(code_type, codes + (i * ElementSize(code_type)), DType::kF32, values.data(), size,
               false);
    Scale(values.data(), scale_row, column + i, size);
    CastFloats(DType::kF32, values.data(), dtype_, out + (i * ElementSize(dtype_)), size, stream);
  }
}

void Decoder::DecodeNibbles(const std::byte* codes, int64_t scale_row, int64_t column,
                            int64_t count, std::byte* out, bool stream) const {
  static constexpr std::array<std::byte, kBatch / kNibbleGroup> kUnscaled{};
  const bool numbers = weight_.scale_kind == Scales::kNumber;
  const DType table_type = numbers || dtype_ == DType::kF64 ? DType::kF32 : dtype_;
  const std::byte* const tables = quant::E2m1Tables(weight_.scale_kind, table_type);
  const int64_t width = ElementSize(table_type);
  alignas(64) std::array<float, kBatch> buffer;
  while (count > 0) {
    const int64_t lead = column % kNibbleGroup;
    const int64_t size = std::min(kBatch - lead, count);
    const int64_t group = (column - first_code_column_) / kNibbleGroup;
    const bool direct = lead == 0 && !numbers && table_type == dtype_ && !stream;
    std::byte* const values = direct ? out : reinterpret_cast<std::byte*>(buffer.data());
    const std::byte* const ids =
        numbers ? kUnscaled.data() : scales_ + (scale_row * scales_per_row_) + group;
    BestKernels().lookup_nibbles(codes + (group * kNibbleGroup / 2), lead + size, tables, ids,
                                 width, values);
    if (numbers) Scale(buffer.data() + lead, scale_row, column, size);
    if (!direct) CastFloats(table_type, values + (lead * width), dtype_, out, size, stream);
    column += size;
    count -= size;
    out += size * ElementSize(dtype_);
  }
}

void RunQuantizedTile(const plan::Block& block, const Box& tile, const TileContext& context) {
  const size_t last = tile.shape.size() - 1;
  const int64_t step = block.strides[last];
  Box box = tile;
  for (size_t d = 0; d <= last; ++d) {
    box.origin[d] = block.origin[d] + (tile.origin[d] * block.strides[d]);
  }
  box.shape[last] = ((tile.shape[last] - 1) * step) + 1;
  Decoder decoder(*block.quantized, box, block.destination_dtype, context);

  const int64_t width = ElementSize(block.destination_dtype);
  const int64_t rows = last > 0 ? tile.shape[last - 1] : 1;
  const int64_t columns = tile.shape[last];
  const Dims strides = {last > 0 ? block.destination_strides[last - 1] : 0,
                        block.destination_strides[last]};
  std::byte* const out = block.destination + (Dot(tile.origin, block.destination_strides) * width);
  if (step == 1 && strides[1] == 1) {
    for (int64_t r = 0; r < rows; ++r) {
      decoder.Decode(r, 0, columns, out + (r * strides[0] * width), context.stream);
    }
    return;
  }
  // Panels are small enough to stay in the cache between decoding and scattering.
  constexpr int64_t kPanelBytes = int64_t{128} << 10;
  const int64_t panel = std::max<int64_t>(kPanelBytes / width / rows / step, 1);
  for (int64_t c = 0; c < columns; c += panel) {
    const int64_t wanted = std::min(panel, columns - c);
    const int64_t decoded = ((wanted - 1) * step) + 1;
    // The padding keeps the rows of a wide panel from sharing cache sets.
    const int64_t pitch = decoded + (decoded >= 128 ? 64 / width : 0);
    std::byte* const values = context.worker.values.Get(rows * pitch * width);
    for (int64_t r = 0; r < rows; ++r) {
      decoder.Decode(r, c * step, decoded, values + (r * pitch * width), false);
    }
    kernels::CopyStrided({rows, wanted}, width, values, {pitch, step},
                         out + (c * strides[1] * width), strides, context.stream);
  }
}

}  // namespace tensorhaul::exec
