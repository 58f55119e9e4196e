#include "views/logical.h"

#include <numeric>

namespace tensorhaul::views {
namespace {

LogicalTensor WholeLeaf(std::string name, DType dtype, Leaf leaf) {
  LogicalTensor tensor{.name = std::move(name), .dtype = dtype, .shape = leaf.shape()};
  Dims axes(tensor.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  tensor.parts.push_back(
      {Box::Whole(tensor.shape), std::move(leaf), Dims(tensor.shape.size(), 0), std::move(axes)});
  return tensor;
}

}  // namespace

LogicalTensor LogicalTensor::Of(const formats::StoredPtr& stored) {
  constexpr size_t kFewChunks = 32;
  Leaf leaf{.stored = stored};
  if (stored->chunks.size() > kFewChunks) {
    std::vector<Box> boxes;
    boxes.reserve(stored->chunks.size());
    for (const formats::Chunk& chunk : stored->chunks) boxes.push_back(chunk.box);
    leaf.chunk_index = std::make_shared<BoxIndex>(boxes);
  }
  LogicalTensor tensor = WholeLeaf(stored->name, stored->dtype, std::move(leaf));
  tensor.stored = {stored};
  return tensor;
}

LogicalTensor LogicalTensor::Of(std::string name, DType dtype,
                                std::shared_ptr<const quant::Description> quantized) {
  LogicalTensor tensor = WholeLeaf(std::move(name), dtype, {.quantized = std::move(quantized)});
  tensor.role = Role::kDequantized;
  return tensor;
}

const Dims& LogicalTensor::declared_shape() const {
  return stored.size() == 1 && stored[0]->packed_shape ? *stored[0]->packed_shape : shape;
}

LogicalTensor Transposed(LogicalTensor tensor, size_t a, size_t b) {
  std::swap(tensor.shape[a], tensor.shape[b]);
  for (Part& part : tensor.parts) {
    for (Dims* dims : {&part.box.origin, &part.box.shape, &part.leaf_axes}) {
      std::swap((*dims)[a], (*dims)[b]);
    }
  }
  return tensor;
}

}  // namespace tensorhaul::views
