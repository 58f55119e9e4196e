#include "catalog/catalog.h"

#include <algorithm>
#include <mutex>

#include "base/dtypes.h"
#include "base/fail.h"

namespace tensorhaul {

class ChunkLocator {
 public:
  explicit ChunkLocator(std::function<Chunk()> locate) : locate_(std::move(locate)) {}

  const Chunk& Get() {
    const std::scoped_lock lock(mutex_);
    if (chunk_ == nullptr) chunk_ = std::make_unique<Chunk>(locate_());
    return *chunk_;
  }

 private:
  std::mutex mutex_;
  std::function<Chunk()> locate_;
  std::unique_ptr<Chunk> chunk_;
};

const Chunk& Chunk::Located() const { return locator != nullptr ? locator->Get() : *this; }

Chunk Chunk::Deferred(Box box, io::SourcePtr file, std::function<Chunk()> locate) {
  // The offset lies outside every source, so that a read which skips Located() fails.
  Dims strides(box.shape.size(), 0);
  return {.box = std::move(box),
          .strides = std::move(strides),
          .source = std::move(file),
          .offset = -1,
          .locator = std::make_shared<ChunkLocator>(std::move(locate))};
}

StoredTensor StoredTensor::Dense(std::string name, DType dtype, Dims shape, io::SourcePtr source,
                                 int64_t offset) {
  StoredTensor tensor{.name = std::move(name), .dtype = dtype, .shape = std::move(shape)};
  if (ElementCount(tensor.shape) > 0) {
    tensor.chunks.push_back({.box = Box::Whole(tensor.shape),
                             .strides = RowMajorStrides(tensor.shape),
                             .source = std::move(source),
                             .offset = offset});
  }
  return tensor;
}

StoredTensor StoredTensor::InMemory(std::string name, const ConstTensorView& view) {
  const auto bytes = CheckedByteCount(view.shape, ElementSize(view.dtype));
  const Dims strides = bytes && view.strides.empty() ? RowMajorStrides(view.shape) : view.strides;
  if (!bytes || strides.size() != view.shape.size() || (*bytes > 0 && view.data == nullptr) ||
      IsBitPacked(view.dtype) || std::ranges::any_of(strides, [](int64_t s) { return s < 0; })) {
    Fail(ErrorKind::kInvalidArgument, "",
         "tensor {} is not a valid view: {} of shape {} with strides {}", Quoted(name),
         DTypeName(view.dtype), FormatDims(view.shape), FormatDims(strides));
  }
  const std::span memory(static_cast<const std::byte*>(view.data),
                         StridedExtent(view.shape, strides) * ElementSize(view.dtype));
  StoredTensor tensor =
      Dense(std::move(name), view.dtype, view.shape, io::WrapMemory(memory, ""), 0);
  for (Chunk& chunk : tensor.chunks) chunk.strides = strides;
  return tensor;
}

}  // namespace tensorhaul
