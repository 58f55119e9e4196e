#include "views/block_cuts.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"

namespace tensorhaul::views {
namespace {

bool IsWhole(const LogicalTensor& tensor, const quant::Weight& weight) {
  const Dims& shape = weight.encoding->shape;
  return tensor.parts.size() == 1 && tensor.shape.size() == shape.size() &&
         ElementCount(tensor.shape) == ElementCount(shape);
}

[[noreturn]] void FailInsideBlock(std::string_view name, int64_t at, int64_t block) {
  FailToCut(name, fmt::format("a cut at {} would fall inside a block of {}", at, block));
}

bool SameKind(const quant::Encoding& a, const quant::Encoding& b) {
  const auto kind = [](const auto* input) { return std::pair(input->dtype, input->shape.size()); };
  return a.block == b.block && std::ranges::equal(a.inputs(), b.inputs(), {}, kind, kind);
}

// Does to input number `input` of each part's weight what `tensor` does to the values. Each of its
// elements stands for a box of `unit` values.
LogicalTensor Follow(const LogicalTensor& tensor, size_t input, const Dims& unit) {
  std::unordered_map<const StoredTensor*, StoredPtr> owned;
  for (const StoredPtr& stored : tensor.stored) owned[stored.get()] = stored;
  const StoredTensor& first = *tensor.parts[0].leaf.quantized->inputs()[input];
  LogicalTensor result{.name = first.name, .dtype = first.dtype, .shape = tensor.shape};
  for (const Part& values : tensor.parts) {
    const StoredPtr& stored = owned.at(values.leaf.quantized->inputs()[input]);
    Part& part = result.parts.emplace_back(values);
    part.leaf = LogicalTensor::Of(stored).parts[0].leaf;
    result.stored.push_back(stored);
    for (size_t axis = 0; axis < unit.size(); ++axis) {
      const int64_t start = part.leaf_origin[axis];
      if (start % unit[axis] != 0) FailInsideBlock(tensor.name, start, unit[axis]);
      part.leaf_origin[axis] /= unit[axis];
    }
    for (size_t d = 0; d < tensor.shape.size(); ++d) {
      const int64_t size = part.leaf_axes[d] == Part::kNewAxis ? 1 : unit[part.leaf_axes[d]];
      Progression& indices = part.spans[d].indices;
      if (indices.step > 1 || part.spans[d].leaf_step > 1) FailToCut(tensor.name, kUnknownLayout);
      if (indices.start % size != 0) FailInsideBlock(tensor.name, indices.start, size);
      indices = {indices.start / size, CeilDiv(indices.count, size)};
      result.shape[d] = CeilDiv(tensor.shape[d], size);
    }
  }
  return result;
}

std::vector<Interval> InUnits(const std::vector<Interval>& intervals, int64_t unit, int64_t size,
                              std::string_view name) {
  std::vector<Interval> result;
  for (const Interval& interval : intervals) {
    for (const int64_t at : {interval.start, interval.stop}) {
      if (at % unit != 0 && at != size) FailInsideBlock(name, at, unit);
    }
    result.push_back({interval.start / unit, CeilDiv(interval.stop, unit)});
  }
  return result;
}

}  // namespace

void FailToCut(std::string_view name, std::string_view reason) {
  Fail(ErrorKind::kUnsupported, "",
       "tensor {} is quantized, and {}; add --dequantize (dequantize=True in Python)", Quoted(name),
       reason);
}

std::optional<BlockLayout> LayoutOf(const quant::Weight& weight) {
  const std::string& scheme = weight.scheme;
  const quant::Encoding& encoding = *weight.encoding;
  const bool in_blocks = scheme.starts_with("fp8 block") || scheme.starts_with("fp4 block") ||
                         scheme == "mxfp8" || scheme == "mxfp4";
  const bool scales_repeat = scheme.starts_with("fp8 per ");
  const auto is_scalar = [](const auto& stored) { return ElementCount(stored->shape) == 1; };
  if ((!in_blocks && !scales_repeat) || weight.stored.size() < 2 ||
      encoding.inputs() != std::vector{weight.stored[0].get(), weight.stored[1].get()} ||
      !std::all_of(weight.stored.begin() + 2, weight.stored.end(), is_scalar)) {
    return std::nullopt;
  }
  const Dims& shape = encoding.shape;
  const Dims& codes = weight.stored[0]->shape;
  const Dims& scales = weight.stored[1]->shape;
  if (codes.size() < shape.size() || scales.size() > shape.size() || ElementCount(shape) == 0) {
    return std::nullopt;
  }
  for (size_t d = 0; d < shape.size(); ++d) {
    if ((d + 1 < shape.size() && codes[d] != shape[d]) ||
        (d < scales.size() ? scales[d] : 1) != CeilDiv(shape[d], encoding.block[d])) {
      return std::nullopt;
    }
  }
  return BlockLayout{encoding.block, shape.back() / codes[shape.size() - 1], weight.transposed,
                     scales_repeat};
}

std::vector<LogicalTensor> StoredForm(const LogicalTensor& tensor, const quant::Weight& first) {
  std::vector<LogicalTensor> stored;
  if (IsWhole(tensor, first)) {
    for (const StoredPtr& piece : first.stored) stored.push_back(LogicalTensor::Of(piece));
    return stored;
  }
  const std::optional<BlockLayout> layout = LayoutOf(first);
  const size_t rank = first.encoding->shape.size();
  if (!layout || layout->transposed || layout->scales_repeat || tensor.parts.empty() ||
      first.stored[0]->shape.size() != rank || first.stored[1]->shape.size() != rank) {
    FailToCut(tensor.name, kUnknownLayout);
  }
  for (const Part& part : tensor.parts) {
    if (!part.leaf.quantized || !SameKind(*part.leaf.quantized, *first.encoding)) {
      FailToCut(tensor.name, "not all of its parts are quantized alike");
    }
  }
  if (tensor.stored.size() > 2 * tensor.parts.size()) {
    FailToCut(tensor.name, "the scales of its activations cannot be rearranged");
  }
  Dims cell(rank, 1);
  cell.back() = layout->cell_size;
  stored.push_back(Follow(tensor, 0, cell));
  stored.push_back(Follow(tensor, 1, layout->block));
  return stored;
}

std::vector<Selection> SelectStored(const LogicalTensor& tensor, Selection selection,
                                    const std::optional<BlockLayout>& layout,
                                    std::span<const TensorSpec> stored) {
  std::vector<Selection> result;
  for (const TensorSpec& spec : stored) result.push_back(SelectAll(spec.shape));
  if (SelectedShape(selection) == tensor.shape) return result;
  if (!layout) FailToCut(tensor.name, kUnknownLayout);
  Dims shape = tensor.shape;
  const size_t rank = shape.size();
  if (layout->transposed) {
    std::swap(shape[rank - 1], shape[rank - 2]);
    std::swap(selection[rank - 1], selection[rank - 2]);
  }
  // Stacking adds a leading dimension, and splitting a stack drops one.
  Dims block(rank, 1);
  std::copy_n(layout->block.rbegin(), std::min(rank, layout->block.size()), block.rbegin());
  for (size_t d = 0; d < rank; ++d) {
    if (!layout->scales_repeat || block[d] < shape[d]) {
      std::vector<Interval> scales = InUnits(selection[d], block[d], shape[d], tensor.name);
      if (d < result[1].size()) result[1][d] = std::move(scales);
    }
    result[0][d] =
        InUnits(selection[d], d + 1 == rank ? layout->cell_size : 1, shape[d], tensor.name);
  }
  return result;
}

}  // namespace tensorhaul::views
