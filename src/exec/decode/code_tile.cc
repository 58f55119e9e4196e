#include "exec/decode/code_tile.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "kernels/cast.h"

namespace tensorhaul::exec {
namespace {

using kernels::BestKernels;
using kernels::kNibbleGroup;
using Packing = quant::PackedInts::Packing;

// The buffer has room for the last word.
template <typename Word, typename Change>
void ChangeWords(std::byte* data, int64_t bytes, const Change& change) {
  for (int64_t at = 0; at < bytes; at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, data + at, sizeof(Word));
    word = change(word);
    std::memcpy(data + at, &word, sizeof(Word));
  }
}

}  // namespace

void CastFloats(DType from, const void* in, DType to, void* out, int64_t count, bool non_temporal) {
  std::ignore = kernels::Cast(from, static_cast<const std::byte*>(in), to,
                              static_cast<std::byte*>(out), count, non_temporal);
}

Box BoxWithin(const StoredTensor& tensor, const Dims& grid, const Box& box) {
  Box stored = Box::Whole(tensor.shape);
  for (size_t d = 0, g = 0; d < tensor.shape.size(); ++d) {
    if (tensor.shape[d] == 1) continue;
    while (grid[g] == 1) ++g;
    stored.origin[d] = box.origin[g];
    stored.shape[d] = box.shape[g++];
  }
  return stored;
}

CodeTile::CodeTile(const quant::PackedInts& fields, const Dims& grid, const Box& box,
                   const TileContext& context)
    : fields_(fields), bits_(fields.format.bits), first_column_(box.origin.back()) {
  const StoredTensor& tensor = *fields.tensor;
  Box stored;
  if (fields.packing == Packing::kElements) {
    bits_ = 8 * ElementSize(tensor.dtype);
    row_bytes_ = box.shape.back() * ElementSize(tensor.dtype);
    stored = BoxWithin(tensor, grid, box);
  } else {
    stored = fields.packing == Packing::kAlongRows ? LocateStream(box) : LocateWords(box);
  }
  const int64_t bytes = ElementCount(stored.shape) * ElementSize(tensor.dtype);
  std::byte* const data = context.buffers.codes.Get(bytes + 8);
  if (fields.table != nullptr) table_ = quant::MakeFloatPlanes(*fields.table);
  if (fields.packing == Packing::kElements && context.mapped_ranges != nullptr) {
    data_ = FindWhole(plan::PlanStoredBox(tensor, stored, tensor.dtype, data), context);
    if (data_ != nullptr) return;
  }
  ReadStoredBox(tensor, stored, tensor.dtype, data, context);
  data_ = data;
  if (fields.high_nibble_first) {
    constexpr uint64_t kLow = 0x0F0F0F0F0F0F0F0F;
    ChangeWords<uint64_t>(data, bytes,
                          [](uint64_t word) { return (word & kLow) << 4 | (word >> 4 & kLow); });
  }
  if (fields.signed_nibbles) {
    ChangeWords<uint64_t>(data, bytes, [](uint64_t word) { return word ^ 0x8888888888888888; });
  }
  if (fields.less_one && 32 % bits_ == 0) {
    const uint32_t ones = 0xFFFFFFFFU / ((1U << bits_) - 1);
    ChangeWords<uint32_t>(data, bytes, [&](uint32_t word) { return word + ones; });
  }
}

Box CodeTile::LocateStream(const Box& box) {
  const StoredTensor& tensor = *fields_.tensor;
  const bool has_cells = tensor.shape.size() > box.shape.size();
  const int64_t cell_bytes = ElementSize(tensor.dtype) * (has_cells ? tensor.shape.back() : 1);
  const int64_t end = box.origin.back() + box.shape.back();
  first_column_ -= first_column_ % kNibbleGroup;
  Box cells = box;
  cells.origin.back() = first_column_ / 8 * bits_ / cell_bytes;
  cells.shape.back() = CeilDiv(end * bits_, 8 * cell_bytes) - cells.origin.back();
  row_bytes_ = cells.shape.back() * cell_bytes;
  if (has_cells) {
    cells.origin.push_back(0);
    cells.shape.push_back(tensor.shape.back());
  }
  return cells;
}

Box CodeTile::LocateWords(const Box& box) {
  Box words = box;
  const int64_t start = box.origin.end()[-2] * bits_;
  first_bit_ = start % 32;
  words.origin.end()[-2] = start / 32;
  words.shape.end()[-2] = CeilDiv(first_bit_ + (box.shape.end()[-2] * bits_), 32);
  row_bytes_ = box.shape.back() * 4;
  return words;
}

float* CodeTile::Read(int64_t row, int64_t column, int64_t count, float* buffer) const {
  if (fields_.packing == Packing::kDownColumns) {
    const int64_t bit = first_bit_ + (row * bits_);
    const std::byte* const words = data_ + (bit / 32 * row_bytes_) + ((column - first_column_) * 4);
    BestKernels().unpack_across({words, row_bytes_}, static_cast<int>(bit % 32), count,
                                fields_.format, buffer);
    return buffer;
  }
  if (fields_.packing == Packing::kElements) {
    if (fields_.tensor->dtype == DType::kI8) {
      BestKernels().unpack_row(At(row, column), count, {.is_signed = true}, buffer);
    } else {
      CastFloats(fields_.tensor->dtype, At(row, column), DType::kF32, buffer, count);
    }
    return buffer;
  }
  const int64_t lead = column % kNibbleGroup;
  if (fields_.table != nullptr) {
    static constexpr std::array<std::byte, (kDecodeBatch / kNibbleGroup) + 1> kFirstTable{};
    BestKernels().lookup_nibbles(At(row, column - lead), lead + count, table_.data(),
                                 kFirstTable.data(), sizeof(float),
                                 reinterpret_cast<std::byte*>(buffer));
    return buffer + lead;
  }
  BestKernels().unpack_row(At(row, column - lead), lead + count, fields_.format, buffer);
  if (fields_.less_one && 32 % bits_ != 0) {
    const auto top = static_cast<float>((1 << bits_) - 1);
    for (float& field : std::span(buffer + lead, count)) field = field == top ? 0 : field + 1;
  }
  return buffer + lead;
}

}  // namespace tensorhaul::exec
