#include "catalog/catalog.h"

#include <algorithm>
#include <utility>

#include "base/dtypes.h"
#include "base/fail.h"

namespace tensorhaul {

void ChunkLocator::Prepare() {
  const std::scoped_lock lock(mutex_);
  failure_ = nullptr;
  try {
    Find();
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
}

const Chunk& ChunkLocator::Get() {
  if (done_) return *chunk_;
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  Find();
  return *chunk_;
}

void ChunkLocator::Find() {
  if (done_) return;
  chunk_ = std::make_unique<Chunk>(locate_());
  locate_ = nullptr;
  done_ = true;
}

const Chunk& Chunk::Located() const { return locator != nullptr ? locator->Get() : *this; }

Chunk Chunk::Deferred(Box box, io::SourcePtr file, int64_t position,
                      std::function<Chunk()> locate) {
  // The offset lies outside every source, so that a read which skips Located() fails.
  Dims strides(box.shape.size(), 0);
  return {.box = std::move(box),
          .strides = std::move(strides),
          .source = std::move(file),
          .offset = -1,
          .locator = std::make_shared<ChunkLocator>(position, std::move(locate))};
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
