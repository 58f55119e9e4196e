#include "views/logical.h"

#include <numeric>

#include "views/low_rank.h"

namespace tensorhaul::views {

const Dims& Leaf::shape() const {
  if (stored) return stored->shape;
  return quantized ? quantized->shape : sum->base.shape;
}

LogicalTensor LogicalTensor::Of(std::string name, DType dtype, Leaf leaf) {
  LogicalTensor tensor{.name = std::move(name), .dtype = dtype, .shape = leaf.shape()};
  Dims axes(tensor.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::vector<Part::Span> spans;
  spans.reserve(axes.size());
  for (const int64_t size : tensor.shape) spans.push_back({{0, size}});
  tensor.parts.push_back(
      {std::move(spans), std::move(leaf), Dims(tensor.shape.size(), 0), std::move(axes)});
  return tensor;
}

void Part::Keep(size_t dim, const Progression& positions) {
  Span& span = spans[dim];
  if (positions.start > 0) leaf_origin[leaf_axes[dim]] += positions.start * span.leaf_step;
  span = {span.indices.At(positions), positions.count > 1 ? span.leaf_step * positions.step : 1};
}

void Part::InsertDimension(size_t dim, int64_t index) {
  spans.insert(spans.begin() + static_cast<ptrdiff_t>(dim), Span{.indices = {index, 1}});
  leaf_axes.insert(leaf_axes.begin() + static_cast<ptrdiff_t>(dim), kNewAxis);
}

void Part::EraseDimension(size_t dim) {
  spans.erase(spans.begin() + static_cast<ptrdiff_t>(dim));
  leaf_axes.erase(leaf_axes.begin() + static_cast<ptrdiff_t>(dim));
}

LogicalTensor LogicalTensor::Of(const StoredPtr& stored) {
  constexpr size_t kFewChunks = 32;
  Leaf leaf{.stored = stored};
  if (stored->chunks.size() > kFewChunks) {
    std::vector<Box> boxes;
    boxes.reserve(stored->chunks.size());
    for (const Chunk& chunk : stored->chunks) boxes.push_back(chunk.box);
    leaf.chunk_index = std::make_shared<BoxIndex>(boxes);
  }
  LogicalTensor tensor = Of(stored->name, stored->dtype, std::move(leaf));
  tensor.stored = {stored};
  return tensor;
}

LogicalTensor LogicalTensor::Of(std::string name, DType dtype,
                                std::shared_ptr<const quant::Encoding> quantized) {
  LogicalTensor tensor = Of(std::move(name), dtype, Leaf{.quantized = std::move(quantized)});
  tensor.role = Role::kDequantized;
  return tensor;
}

const Dims& LogicalTensor::declared_shape() const {
  return stored.size() == 1 && stored[0]->packed_shape ? *stored[0]->packed_shape : shape;
}

LogicalTensor Transposed(LogicalTensor tensor, size_t a, size_t b) {
  std::swap(tensor.shape[a], tensor.shape[b]);
  for (Part& part : tensor.parts) {
    std::swap(part.spans[a], part.spans[b]);
    std::swap(part.leaf_axes[a], part.leaf_axes[b]);
  }
  return tensor;
}

}  // namespace tensorhaul::views
