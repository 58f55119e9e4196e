#include "decode/row_decoder.h"

#include <algorithm>
#include <array>
#include <functional>

#include "kernels/kernels.h"
#include "quant/tables.h"

namespace tensorhaul::decode {
namespace {

using kernels::BestKernels;
using kernels::kNibbleGroup;
using kernels::kTableEntries;
using quant::Encoding;
using Formula = Encoding::Formula;

constexpr int64_t kBatchGroups = kDecodeBatch / kNibbleGroup;

// Replaces each value by `apply(value, number)`, with one of `numbers` for each group.
template <typename Apply>
void ApplyByGroup(float* values, int64_t count, const float* numbers, kernels::Groups groups,
                  const Apply& apply) {
  for (int64_t at = 0, size = groups.first; at < count; at += size, size = groups.size) {
    size = std::min(size, count - at);
    const float number = *numbers++;
    for (float& value : std::span(values + at, size)) value = apply(value, number);
  }
}

// A table must serve many codes to repay its making.
bool CanExpandE4m3(const Encoding& weight, DType dtype) {
  const int64_t rows = weight.block.size() > 1 ? weight.block.end()[-2] : 1;
  const int64_t columns = weight.block.back();
  return weight.codes.tensor->dtype == DType::kF8E4M3 &&
         weight.codes.packing == quant::PackedInts::Packing::kElements && dtype == DType::kBF16 &&
         weight.rounding != DType::kF16 && !weight.zeros.tensor && !weight.group_index &&
         weight.formula == Formula::kMultiply && !weight.row_divisors && columns >= 32 &&
         std::min(rows, int64_t{256}) * std::min(columns, int64_t{256}) >= 256;
}

bool CanLookUpNibbles(const Encoding& weight, DType dtype) {
  const quant::PackedInts& codes = weight.codes;
  return UsesExponentTables(weight) ||
         (codes.packing == quant::PackedInts::Packing::kAlongRows && codes.format.bits == 4 &&
          !codes.format.interleaved && !weight.group_index && !weight.row_divisors &&
          ElementSize(dtype) == 2 && weight.block.back() % kNibbleGroup == 0);
}

}  // namespace

RowDecoder::RowDecoder(const EncodedTile& tile, DType dtype, Workspace& workspace)
    : weight_(tile.weight),
      dtype_(dtype),
      first_column_(tile.inputs.values.origin.back()),
      scales_(tile, dtype, workspace),
      codes_(weight_.codes, tile.inputs.codes, tile.codes, workspace.gathered),
      expands_e4m3_(CanExpandE4m3(weight_, dtype)),
      looks_up_nibbles_(CanLookUpNibbles(weight_, dtype)) {
  if (!looks_up_nibbles_ || UsesExponentTables(weight_)) return;
  const quant::PackedInts& codes = weight_.codes;
  all_codes_.resize(kBatchGroups * kTableEntries);
  for (int64_t i = 0; i < std::ssize(all_codes_); ++i) {
    const int64_t code = i % kTableEntries;
    all_codes_[i] = codes.table != nullptr ? (*codes.table)[code]
                                           : static_cast<float>(code - codes.format.offset);
  }
}

void RowDecoder::Decode(int64_t row, int64_t column, int64_t count, std::byte* out,
                        bool non_temporal) {
  if (weight_.flat) {
    column += row * weight_.shape.back();
    row = 0;
  }
  const Run run{row, scales_.RowFor(row), column + first_column_, count, out, non_temporal};
  if (looks_up_nibbles_) {
    LookUpNibbles(run);
  } else if (!expands_e4m3_ || !ExpandE4m3(run)) {
    Compute(run);
  }
}

void RowDecoder::Finish(const float* codes, int64_t count, const kernels::Scaling& scaling,
                        std::byte* out, bool non_temporal) const {
  if (weight_.formula != Formula::kMultiply) {
    FinishInSteps(codes, count, scaling, nullptr, out, non_temporal);
    return;
  }
  if (weight_.rounding == dtype_ || (weight_.rounding == DType::kF32 && dtype_ != DType::kF64)) {
    BestKernels().dequantize(codes, count, scaling, dtype_, out, non_temporal);
    return;
  }
  alignas(64) std::array<std::byte, sizeof(float) * kDecodeBatch> rounded;
  BestKernels().dequantize(codes, count, scaling, weight_.rounding, rounded.data(), false);
  CastFloats(weight_.rounding, rounded.data(), dtype_, out, count, non_temporal);
}

void RowDecoder::FinishInSteps(const float* codes, int64_t count, const kernels::Scaling& scaling,
                               const float* divisor, std::byte* out, bool non_temporal) const {
  constexpr float kOne = 1;
  const kernels::Scaling unscaled = {&kOne, nullptr, {count, count}};
  alignas(64) std::array<float, kDecodeBatch> values;
  alignas(64) std::array<std::byte, sizeof(float) * kDecodeBatch> rounded;
  DType type = weight_.rounding;
  const auto round = [&](const float* in, const kernels::Scaling& by) {
    BestKernels().dequantize(in, count, by, type, rounded.data(), false);
  };
  const auto widen = [&] { CastFloats(type, rounded.data(), DType::kF32, values.data(), count); };
  if (weight_.formula == Formula::kDivide) {
    std::copy_n(codes, count, values.data());
    ApplyByGroup(values.data(), count, scaling.scales, scaling.groups, std::divides());
    round(values.data(), unscaled);
  } else if (weight_.formula == Formula::kAddBias) {
    round(codes, {scaling.scales, nullptr, scaling.groups});
    widen();
    ApplyByGroup(values.data(), count, scaling.zeros, scaling.groups, std::plus());
    round(values.data(), unscaled);
  } else {
    round(codes, scaling);
  }
  if (divisor != nullptr) {
    widen();
    ApplyByGroup(values.data(), count, divisor, unscaled.groups, std::divides());
    type = DType::kF32;
    round(values.data(), unscaled);
  }
  CastFloats(type, rounded.data(), dtype_, out, count, non_temporal);
}

void RowDecoder::Compute(const Run& run) const {
  alignas(64) std::array<float, kDecodeBatch + kNibbleGroup> buffer;
  alignas(64) ScaleTile::Gathered gathered;
  for (int64_t i = 0; i < run.count; i += kDecodeBatch) {
    const int64_t size = std::min(kDecodeBatch, run.count - i);
    const float* const codes = codes_.Read(run.row, run.column + i, size, buffer.data());
    const kernels::Scaling scaling = scales_.For(run.scale_row, run.column + i, size, gathered);
    std::byte* const out = run.out + (i * ElementSize(dtype_));
    if (const float* divisor = scales_.DivisorOf(run.row)) {
      FinishInSteps(codes, size, scaling, divisor, out, run.non_temporal);
    } else {
      Finish(codes, size, scaling, out, run.non_temporal);
    }
  }
}

bool RowDecoder::ExpandE4m3(const Run& run) {
  if (tables_row_ != run.scale_row) {
    tables_row_ = run.scale_row;
    quant::MakeE4m3Tables(scales_.scales(run.scale_row), tables_);
  }
  if (tables_.empty()) return false;
  const int64_t size = weight_.block.back();
  return BestKernels().expand_e4m3(codes_.At(run.row, run.column), run.count,
                                   &tables_[scales_.GroupOf(run.column) * 2 * kTableEntries],
                                   {size - (run.column % size), size}, run.out, run.non_temporal);
}

// Sends the sixteen codes of each group the general way.
void RowDecoder::MakeGroupTables(int64_t scale_row, int64_t group, int64_t count,
                                 std::byte* tables) const {
  alignas(64) std::array<std::byte, 2 * kBatchGroups * kTableEntries> rounded;
  Finish(all_codes_.data(), count * kTableEntries,
         scales_.ForGroups(scale_row, group, {kTableEntries, kTableEntries}), rounded.data(),
         false);
  BestKernels().split_planes(rounded.data(), count, tables);
}

void RowDecoder::LookUpNibbles(Run run) const {
  const DType table_type = dtype_ == DType::kF64 ? DType::kF32 : dtype_;
  const int64_t width = ElementSize(table_type);
  const int64_t block = weight_.block.back();
  alignas(64) std::array<std::byte, kDecodeBatch * sizeof(float)> buffer;
  alignas(64) std::array<std::byte, kBatchGroups * 2 * kTableEntries> group_tables;
  std::array<std::byte, kBatchGroups> group_ids;
  while (run.count > 0) {
    const int64_t lead = run.column % kNibbleGroup;
    const int64_t size = std::min(kDecodeBatch - lead, run.count);
    const int64_t start = run.column - lead;
    const int64_t group = scales_.GroupOf(start);
    const std::byte* tables = group_tables.data();
    const std::byte* ids = group_ids.data();
    if (UsesExponentTables(weight_)) {
      tables = quant::E2m1Tables(weight_.scale_kind, table_type);
      ids = scales_.exponents(run.scale_row) + group;
    } else {
      int64_t id = -1;
      for (int64_t at = 0, end = -(start % block); at < lead + size; at += kNibbleGroup) {
        for (; at >= end; end += block) ++id;
        group_ids[at / kNibbleGroup] = static_cast<std::byte>(id);
      }
      MakeGroupTables(run.scale_row, group, id + 1, group_tables.data());
    }
    const bool direct = lead == 0 && table_type == dtype_ && !run.non_temporal;
    std::byte* const values = direct ? run.out : buffer.data();
    BestKernels().lookup_nibbles(codes_.At(run.row, start), lead + size, tables, ids, width,
                                 values);
    if (!direct)
      CastFloats(table_type, values + (lead * width), dtype_, run.out, size, run.non_temporal);
    run.column += size;
    run.count -= size;
    run.out += size * ElementSize(dtype_);
  }
}

}  // namespace tensorhaul::decode
