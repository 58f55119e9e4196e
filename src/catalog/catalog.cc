#include "catalog/catalog.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/dtypes.h"
#include "base/fail.h"

namespace tensorhaul {

namespace {

class DerivedLocator final : public ChunkLocator {
 public:
  DerivedLocator(std::vector<Chunk> inputs, std::function<Chunk(const std::vector<Chunk>&)> derive)
      : inputs_(std::move(inputs)), derive_(std::move(derive)) {}

  int64_t position() const override {
    return inputs_[0].locator ? inputs_[0].locator->position() : inputs_[0].offset;
  }

  void AddRanges(const Chunk& /*listed*/, io::RangeList& ranges) const override {
    for (const Chunk& input : inputs_) {
      if (input.is_unlocated()) input.locator->AddRanges(input, ranges);
    }
  }

 private:
  Chunk Find(const Chunk& /*listed*/, io::Batch& batch) const override {
    for (const Chunk& input : inputs_) {
      if (input.is_unlocated()) input.locator->Prepare(input, batch);
    }
    return derive_(inputs_);
  }

  std::vector<Chunk> inputs_;
  std::function<Chunk(const std::vector<Chunk>&)> derive_;
};

}  // namespace

void ChunkLocator::Prepare(const Chunk& listed, io::Batch& batch) {
  const std::scoped_lock lock(mutex_);
  if (done_) return;
  try {
    chunk_ = std::make_unique<Chunk>(Find(listed, batch));
    done_ = true;
  } catch (const Error&) {
    failure_ = std::current_exception();
    failure_is_unreported_ = true;
  }
}

const Chunk& ChunkLocator::Result() {
  if (done_) return *chunk_;
  const std::scoped_lock lock(mutex_);
  if (done_) return *chunk_;
  failure_is_unreported_ = false;
  if (failure_) std::rethrow_exception(failure_);
  throw std::logic_error("a chunk was planned before it was located");
}

const Chunk& ChunkLocator::Get(const Chunk& listed) {
  if (!done_ && !failure_is_unreported_) {
    io::RangeList ranges;
    AddRanges(listed, ranges);
    io::Batch batch(std::move(ranges), {.buffers_all = true});
    Prepare(listed, batch);
  }
  return Result();
}

const Chunk& Chunk::Located() const { return locator != nullptr ? locator->Get(*this) : *this; }
const Chunk& Chunk::Known() const { return locator != nullptr ? locator->Result() : *this; }
bool Chunk::is_unlocated() const { return locator != nullptr && !locator->is_done(); }

Chunk Chunk::Deferred(Box box, io::SourcePtr file, std::shared_ptr<ChunkLocator> locator) {
  // The offset lies outside every source, so that a read which skips Located() fails.
  Dims strides(box.shape.size(), 0);
  return {.box = std::move(box),
          .strides = std::move(strides),
          .source = std::move(file),
          .offset = -1,
          .locator = std::move(locator)};
}

Chunk Chunk::Derived(Box box, std::vector<Chunk> inputs,
                     std::function<Chunk(const std::vector<Chunk>&)> derive) {
  io::SourcePtr file = inputs[0].source;
  return Deferred(std::move(box), std::move(file),
                  std::make_shared<DerivedLocator>(std::move(inputs), std::move(derive)));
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
