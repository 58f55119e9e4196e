#include "exec/sum_tile.h"

#include <algorithm>
#include <cmath>

#include "decode/copy_tile.h"
#include "kernels/kernels.h"
#include "plan/tile_inputs.h"
#include "plan/tiling.h"
#include "views/low_rank.h"

namespace tensorhaul::exec {
namespace {

using views::LogicalTensor;
using views::LowRankSum;

void ReadInput(const LogicalTensor& tensor, const Box& box, DType dtype, void* out,
               const TileContext& context, bool may_move_window = false) {
  plan::PlanInPieces(tensor, box, dtype, out, [&](const plan::Plan& plan) {
    RunIntoBuffer(plan, context, may_move_window);
    return true;
  });
}

float* FloatsIn(Scratch& scratch, const Box& box) {
  return reinterpret_cast<float*>(scratch.Get(ElementCount(box.shape) * ElementSize(DType::kF32)));
}

void ReadBase(const LogicalTensor& base, const Box& box, float* out, const TileContext& context) {
  const auto is_exact = [&](const views::Part& part) {
    return part.leaf.stored && part.leaf.stored->dtype == base.dtype;
  };
  if (base.dtype == DType::kF32 || std::ranges::all_of(base.parts, is_exact)) {
    ReadInput(base, box, DType::kF32, out, context, context.may_move_window);
    return;
  }
  const int64_t count = ElementCount(box.shape);
  std::byte* const rounded =
      context.step.buffers.sum.rounded_base.Get(count * ElementSize(base.dtype));
  ReadInput(base, box, base.dtype, rounded, context, context.may_move_window);
  kernels::BestKernels().widen(base.dtype, rounded, out, count);
}

// The row-major values of a box, before they are scaled to any length. They last until the next.
float* AddUp(const LowRankSum& sum, const Box& box, const TileContext& context) {
  SumBuffers& buffers = context.step.buffers.sum;
  const auto [base, left, right] = plan::InputsOf(sum, box);
  float* const values = FloatsIn(buffers.sums, box);
  float* const lefts = FloatsIn(buffers.left, left.second);
  float* const rights = FloatsIn(buffers.right, right.second);
  ReadBase(sum.base, box, values, context);
  ReadInput(sum.left, left.second, DType::kF32, lefts, context);
  const decltype(buffers.right_holds) wanted{&sum, box.origin[1], box.shape[1]};
  if (buffers.right_holds != wanted) {
    buffers.right_holds = {};
    ReadInput(sum.right, right.second, DType::kF32, rights, context);
    buffers.right_holds = wanted;
  }
  kernels::BestKernels().add_product(values, box.shape[0], box.shape[1],
                                     {lefts, rights, sum.rank(), sum.scale});
  return values;
}

// Calls visit(value, line) in row-major order. A line is a row or a column, counted in the matrix.
template <typename Visit>
void ForEachValue(float* values, const Box& box, size_t axis, const Visit& visit) {
  for (int64_t row = box.origin[0]; row < box.origin[0] + box.shape[0]; ++row) {
    for (int64_t column = box.origin[1]; column < box.origin[1] + box.shape[1]; ++column) {
      visit(*values++, axis == 0 ? row : column);
    }
  }
}

// Each line's squares are added in their own order, so the cut into tiles changes no bit.
std::vector<float> WorkOutFactors(const LowRankSum& sum, const LowRankSum::Lengths& lengths,
                                  int64_t first, const TileContext& context) {
  const size_t axis = lengths.axis;
  plan::Copy lines{.shape = sum.base.shape, .strides = {1, 1}, .sum = &sum, .origin = {0, 0}};
  const int64_t count = std::min(sum.block_lines(), lines.shape[axis] - first);
  lines.origin[axis] = first;
  lines.shape[axis] = count;
  plan::TileSum(lines);
  std::vector<double> squares(count);
  for (int64_t i = 0; i < lines.TileCount(); ++i) {
    context.step.job.Poll();
    const Box box = plan::WeightBox(lines, lines.Tile(i));
    ForEachValue(AddUp(sum, box, context), box, axis,
                 [&](double value, int64_t line) { squares[line - first] += value * value; });
  }
  std::vector<float> factors(count);
  ReadInput(lengths.values, {{first}, {count}}, DType::kF32, factors.data(), context);
  for (int64_t i = 0; i < count; ++i) factors[i] /= static_cast<float>(std::sqrt(squares[i]));
  return factors;
}

// For each line of the box.
std::vector<float> FactorsOf(const LowRankSum& sum, const LowRankSum::Lengths& lengths,
                             const Box& box, const TileContext& context) {
  const int64_t size = sum.block_lines();
  const int64_t start = box.origin[lengths.axis];
  const int64_t stop = start + box.shape[lengths.axis];
  std::vector<float> factors;
  for (int64_t first = start / size * size; first < stop; first += size) {
    LowRankSum::Factors& block = sum.factors[first / size];
    const std::scoped_lock lock(block.mutex);
    if (block.values.empty()) block.values = WorkOutFactors(sum, lengths, first, context);
    factors.insert(factors.end(), block.values.begin() + std::max<int64_t>(start - first, 0),
                   block.values.begin() + std::min(stop - first, size));
  }
  return factors;
}

const float* Compute(const LowRankSum& sum, const Box& box, const TileContext& context) {
  if (!sum.lengths) return AddUp(sum, box, context);
  const std::vector<float> factors = FactorsOf(sum, *sum.lengths, box, context);
  float* const values = AddUp(sum, box, context);
  const auto scale = kernels::BestKernels().scale;
  const int64_t columns = box.shape[1];
  if (sum.lengths->axis == 0) {
    scale(values, box.shape[0] * columns, factors.data(), {columns, columns});
    return values;
  }
  for (int64_t row = 0; row < box.shape[0]; ++row) {
    scale(values + (row * columns), columns, factors.data(), {1, 1});
  }
  return values;
}

}  // namespace

void RunSumTile(const plan::Copy& copy, const Box& tile, std::byte* out,
                const TileContext& context) {
  const Box box = plan::WeightBox(copy, tile);
  const std::span values(Compute(*copy.sum, box, context), ElementCount(box.shape));
  // From here on they are like any stored float32 values.
  const Chunk chunk{.source = io::WrapMemory(std::as_bytes(values), "")};
  const plan::Copy stored{.chunk = &chunk,
                          .dtype = DType::kF32,
                          .destination_dtype = copy.destination_dtype,
                          .destination_strides = copy.destination_strides};
  const int64_t overflows =
      decode::CopyTile(stored, tile.shape,
                       {chunk.source->memory(), {box.shape[1] * copy.strides[0], copy.strides[1]}},
                       out, context.non_temporal, context.step.buffers.workspace);
  if (overflows > 0)
    context.integrity.overflows().Add(*copy.name, copy.destination_dtype, overflows);
}

}  // namespace tensorhaul::exec
