#include "tensorhaul/internal/held_tensor.h"

#include <deque>

#include "api/view.h"
#include "base/fail.h"
#include "catalog/coverage.h"
#include "exec/reader.h"

namespace tensorhaul::internal {
namespace {

class FetchedSource final : public io::Source {
 public:
  FetchedSource(int64_t size, HeldTensor::Fetch fetch) : size_(size), fetch_(std::move(fetch)) {}

  const std::string& name() const override { return name_; }
  int64_t size() const override { return size_; }
  io::ReadCosts costs() const override { return {.gap_bytes = 64 << 10, .has_latency = true}; }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CheckRange(offset, std::ssize(out));
    fetch_(offset, out);
  }

 private:
  std::string name_;
  int64_t size_;
  HeldTensor::Fetch fetch_;
};

}  // namespace

HeldTensor::HeldTensor(std::string name, DType dtype, Dims shape,
                       std::optional<Selection> selection, Copies copies)
    : stored_(
          std::make_shared<StoredTensor>(StoredTensor{std::move(name), dtype, std::move(shape)})),
      selection_(selection ? std::move(*selection) : SelectAll(stored_->shape)),
      copies_(copies) {
  stored_->is_held = true;
}

void HeldTensor::Bind(const ConstTensorView& memory) {
  Spread(StoredTensor::InMemory(stored_->name, memory));
}

void HeldTensor::Bind(const Dims& strides, Fetch fetch) {
  const Dims shape = SelectedShape(selection_);
  const int64_t bytes = StridedExtent(shape, strides) * ElementSize(stored_->dtype);
  StoredTensor local =
      StoredTensor::Dense(stored_->name, stored_->dtype, shape,
                          std::make_shared<FetchedSource>(bytes, std::move(fetch)), 0);
  for (Chunk& chunk : local.chunks) chunk.strides = strides;
  Spread(std::move(local));
}

void HeldTensor::MoveAll(std::span<const std::pair<HeldTensor*, std::span<std::byte>>> places,
                         const JobOptions& job) {
  // The plan points into these.
  std::deque<views::LogicalTensor> tensors;
  plan::Plan plan;
  for (const auto& [held, room] : places) {
    const TensorView place{room.data(), held->stored_->dtype, SelectedShape(held->selection_)};
    if (ElementCount(place.shape) * ElementSize(place.dtype) > std::ssize(room)) {
      Fail(ErrorKind::kInvalidArgument, "", "there is no room for tensor {}",
           Quoted(held->stored_->name));
    }
    plan::AddRead(plan, tensors.emplace_back(views::LogicalTensor::Of(held->stored_)),
                  held->selection_, place);
  }
  exec::RunPlan(std::move(plan), {}, job);
  for (const auto& [held, room] : places) {
    held->Bind({room.data(), held->stored_->dtype, SelectedShape(held->selection_)});
  }
}

void HeldTensor::Spread(StoredTensor local) {
  if (local.shape != SelectedShape(selection_) || local.dtype != stored_->dtype) {
    Fail(ErrorKind::kInvalidArgument, "", "this rank holds {} {} of tensor {}, and not {} {}",
         DTypeName(stored_->dtype), FormatDims(SelectedShape(selection_)), Quoted(stored_->name),
         DTypeName(local.dtype), FormatDims(local.shape));
  }
  stored_->chunks.clear();
  if (!local.chunks.empty()) AddPieces(*stored_, local.chunks[0], selection_);
}

View HeldTensor::view() const {
  static const auto nowhere = std::make_shared<const api::OpenedCheckpoint>(
      api::OpenedCheckpoint{.options = {.verify = false}});
  return api::ViewOf(nowhere, views::LogicalTensor::Of(stored_));
}

}  // namespace tensorhaul::internal
