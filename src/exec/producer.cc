#include "exec/producer.h"

#include <optional>

#include "exec/reader.h"
#include "kernels/cast.h"
#include "plan/tiling.h"

namespace tensorhaul::exec {
namespace {

class TensorProducer final : public Producer {
 public:
  TensorProducer(views::LogicalTensor tensor, DType dtype, int64_t group)
      : tensor_(std::move(tensor)), dtype_(dtype), group_(group) {}

  std::vector<TensorSpec> specs() const override {
    return {{tensor_.name, dtype_, tensor_.declared_shape(),
             ElementCount(tensor_.shape) * ElementSize(dtype_), group_}};
  }

  const views::LogicalTensor& input() const override { return tensor_; }

  int64_t Divide(int64_t budget) override {
    slabs_.emplace(tensor_.shape, plan::GoodSlabBytes(tensor_, budget) / ElementSize(dtype_));
    return slabs_->count();
  }

  Box BoxOf(int64_t step) const override { return slabs_->At(step); }

  void Produce(int64_t step, const StepContext& context, IntegrityCheck& integrity,
               const Emit& emit) override {
    const Box slab = BoxOf(step);
    std::byte* const buffer =
        context.buffers.slab.Get(ElementCount(slab.shape) * ElementSize(dtype_));
    const auto bytes = ReadBox(tensor_, slab, dtype_, buffer, context, integrity);
    // Decoding has no cast of its own that would count these.
    if (dtype_ == DType::kF16 && tensor_.role == views::LogicalTensor::Role::kDequantized) {
      integrity.overflows().Add(
          tensor_.name, dtype_,
          kernels::CountInfiniteHalves(bytes.data(), ElementCount(slab.shape)));
    }
    emit(0, slabs_->Start(slab) * ElementSize(dtype_), bytes);
  }

 private:
  views::LogicalTensor tensor_;
  DType dtype_;
  int64_t group_;
  std::optional<plan::Slabs> slabs_;
};

}  // namespace

std::unique_ptr<Producer> ProduceTensor(views::LogicalTensor tensor, DType dtype, int64_t group) {
  return std::make_unique<TensorProducer>(std::move(tensor), dtype, group);
}

std::vector<TensorSpec> SpecsOf(const Producers& producers) {
  std::vector<TensorSpec> specs;
  for (const auto& producer : producers) {
    for (TensorSpec& spec : producer->specs()) specs.push_back(std::move(spec));
  }
  return specs;
}

}  // namespace tensorhaul::exec
