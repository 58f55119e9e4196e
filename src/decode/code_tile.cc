#include "decode/code_tile.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "kernels/cast.h"

namespace tensorhaul::decode {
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

CodeTile::CodeTile(const quant::PackedInts& fields, const plan::PackedBox& layout,
                   std::span<const std::byte> bytes, Scratch& scratch)
    : fields_(fields), layout_(layout), data_(bytes.data()) {
  if (fields.table != nullptr) table_ = quant::MakeFloatPlanes(*fields.table);
  const bool adds_to_words = fields.less_one && 32 % layout.bits == 0;
  if (!fields.high_nibble_first && !fields.signed_nibbles && !adds_to_words) return;
  const int64_t size = std::ssize(bytes);
  std::byte* const data = scratch.Get(size + 8);
  std::ranges::copy(bytes, data);
  data_ = data;
  if (fields.high_nibble_first) {
    constexpr uint64_t kLow = 0x0F0F0F0F0F0F0F0F;
    ChangeWords<uint64_t>(data, size,
                          [](uint64_t word) { return (word & kLow) << 4 | (word >> 4 & kLow); });
  }
  if (fields.signed_nibbles) {
    ChangeWords<uint64_t>(data, size, [](uint64_t word) { return word ^ 0x8888888888888888; });
  }
  if (adds_to_words) {
    const uint32_t ones = 0xFFFFFFFFU / ((1U << layout_.bits) - 1);
    ChangeWords<uint32_t>(data, size, [&](uint32_t word) { return word + ones; });
  }
}

float* CodeTile::Read(int64_t row, int64_t column, int64_t count, float* buffer) const {
  if (fields_.packing == Packing::kDownColumns) {
    const int64_t bit = layout_.first_bit + (row * layout_.bits);
    const std::byte* const words =
        data_ + (bit / 32 * layout_.row_bytes) + ((column - layout_.first_column) * 4);
    BestKernels().unpack_across({words, layout_.row_bytes}, static_cast<int>(bit % 32), count,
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
  if (fields_.less_one && 32 % layout_.bits != 0) {
    const auto top = static_cast<float>((1 << layout_.bits) - 1);
    for (float& field : std::span(buffer + lead, count)) field = field == top ? 0 : field + 1;
  }
  return buffer + lead;
}

}  // namespace tensorhaul::decode
