#include "exec/fp8_producer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/fail.h"
#include "decode/code_tile.h"
#include "exec/reader.h"
#include "kernels/minifloat.h"
#include "plan/tiling.h"

namespace tensorhaul::exec {
namespace {

using decode::CastFloats;
using decode::kDecodeBatch;
using kernels::BestKernels;

// Whole rows of nearly any model fit, and those are written with one call.
constexpr int64_t kMostBandBytes = int64_t{16} << 20;

// The reciprocal comes first, because that is how torch divides a number by a tensor. A block that
// is zero, or so small that this overflows, is stored as zeros with the scale 1.
float MultiplierFor(float largest) {
  const float multiplier = (1 / largest) * kernels::kLargestE4m3;
  return std::isinf(multiplier) ? 1 : multiplier;
}

// Each step is one band: some neighbouring blocks of one row of the grid.
class BlockFp8Producer final : public Producer {
 public:
  BlockFp8Producer(views::LogicalTensor tensor, DType dtype, int64_t group, std::string path,
                   std::vector<kernels::Squares>& errors)
      : tensor_(std::move(tensor)),
        dtype_(dtype),
        group_(group),
        path_(std::move(path)),
        errors_(errors) {}

  std::vector<TensorSpec> specs() const override {
    const Dims grid = InBlocks(tensor_.shape);
    return {{tensor_.name, DType::kF8E4M3, tensor_.shape, ElementCount(tensor_.shape), group_},
            {tensor_.name + "_scale_inv", DType::kF32, grid, ElementCount(grid) * 4, group_}};
  }

  const views::LogicalTensor& input() const override { return tensor_; }

  int64_t Divide(int64_t budget) override {
    const int64_t block_bytes = kFp8Block * kFp8Block * ElementSize(dtype_);
    band_.assign(tensor_.shape.size(), 1);
    band_.end()[-2] = kFp8Block;
    band_.back() = std::max<int64_t>(std::min(budget, kMostBandBytes) / block_bytes, 1) * kFp8Block;
    int64_t steps = 1;
    for (size_t d = 0; d < band_.size(); ++d) steps *= CeilDiv(tensor_.shape[d], band_[d]);
    errors_.assign(steps, {});
    return steps;
  }

  Box BoxOf(int64_t step) const override { return plan::GridCell(tensor_.shape, band_, step); }

  void Produce(int64_t step, const StepContext& context, IntegrityCheck& integrity,
               const Emit& emit) override {
    const Box band = BoxOf(step);
    const int64_t rows = band.shape.end()[-2];
    const int64_t columns = band.shape.back();
    std::byte* const buffer = context.buffers.slab.Get(rows * columns * ElementSize(dtype_));
    const std::byte* const values =
        ReadBox(tensor_, band, dtype_, buffer, context, integrity).data();

    const std::vector<float> multipliers = FindMultipliers(values, band);
    // The codes overwrite values that have been used.
    std::vector<kernels::Squares> sums(multipliers.size());
    ForEachBlockRow(values, band, [&](const float* row, int64_t count, int64_t block, int64_t at) {
      const auto more = BestKernels().quantize_e4m3(row, count, multipliers[block], buffer + at);
      sums[block].values += more.values;
      sums[block].errors += more.errors;
    });
    std::vector<float> scales(multipliers.size());
    for (size_t block = 0; block < scales.size(); ++block) {
      scales[block] = 1 / multipliers[block];
      const double square = double{scales[block]} * scales[block];
      errors_[step].values += sums[block].values * square;
      errors_[step].errors += sums[block].errors * square;
    }

    const int64_t start = Dot(band.origin, RowMajorStrides(tensor_.shape));
    const int64_t run = columns == tensor_.shape.back() ? rows : 1;
    for (int64_t r = 0; r < rows; r += run) {
      emit(0, start + (r * tensor_.shape.back()), std::span(buffer + (r * columns), run * columns));
    }
    emit(1, 4 * Dot(InBlocks(band.origin), RowMajorStrides(InBlocks(tensor_.shape))),
         std::as_bytes(std::span(scales)));
  }

 private:
  static Dims InBlocks(Dims dims) {
    for (int64_t& size : std::span(dims).last(2)) size = CeilDiv(size, kFp8Block);
    return dims;
  }

  // Calls visit(floats, count, block, position in the band) in row-major order.
  template <typename Visit>
  void ForEachBlockRow(const std::byte* values, const Box& band, const Visit& visit) const {
    const int64_t columns = band.shape.back();
    alignas(64) std::array<float, kDecodeBatch> floats;
    for (int64_t row = 0; row < band.shape.end()[-2]; ++row) {
      for (int64_t column = 0; column < columns; column += kDecodeBatch) {
        const int64_t at = (row * columns) + column;
        const int64_t size = std::min(kDecodeBatch, columns - column);
        CastFloats(dtype_, values + (at * ElementSize(dtype_)), DType::kF32, floats.data(), size);
        for (int64_t i = 0; i < size; i += kFp8Block) {
          visit(&floats[i], std::min(kFp8Block, size - i), (column + i) / kFp8Block, at + i);
        }
      }
    }
  }

  std::vector<float> FindMultipliers(const std::byte* values, const Box& band) const {
    std::vector<uint32_t> largest(CeilDiv(band.shape.back(), kFp8Block));
    ForEachBlockRow(values, band, [&](const float* row, int64_t count, int64_t block, int64_t at) {
      largest[block] = std::max(largest[block], BestKernels().largest_magnitude(row, count));
      if (largest[block] < kernels::kF32Infinity) return;
      const float* const bad =
          std::find_if_not(row, row + count, [](float value) { return std::isfinite(value); });
      Dims index = band.origin;
      index.end()[-2] += at / band.shape.back();
      index.back() += (at % band.shape.back()) + (bad - row);
      Fail(ErrorKind::kInvalidArgument, path_,
           "tensor {} has {} at {}, so it cannot be quantized; mend it, or leave it with --keep",
           Quoted(tensor_.name), std::isnan(*bad) ? "NaN" : "infinity", FormatDims(index));
    });
    std::vector<float> multipliers(largest.size());
    std::ranges::transform(largest, multipliers.begin(),
                           [](uint32_t bits) { return MultiplierFor(std::bit_cast<float>(bits)); });
    return multipliers;
  }

  views::LogicalTensor tensor_;
  DType dtype_;
  int64_t group_;
  std::string path_;
  std::vector<kernels::Squares>& errors_;
  Dims band_;
};

}  // namespace

std::unique_ptr<Producer> ProduceBlockFp8(views::LogicalTensor tensor, DType dtype, int64_t group,
                                          std::string path, std::vector<kernels::Squares>& errors) {
  return std::make_unique<BlockFp8Producer>(std::move(tensor), dtype, group, std::move(path),
                                            errors);
}

}  // namespace tensorhaul::exec
