#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "tensorhaul/dtype.h"
#include "tensorhaul/export.h"

namespace tensorhaul {

// One number per dimension: a shape, strides or a position.
using Dims = std::vector<int64_t>;

// A tensor in someone else's memory. Strides count elements; empty strides mean row-major.
template <typename Pointer>
struct BasicTensorView {
  Pointer data = nullptr;
  DType dtype = DType::kU8;
  Dims shape{};
  Dims strides{};
};
using TensorView = BasicTensorView<void*>;
using ConstTensorView = BasicTensorView<const void*>;

// A row-major tensor that owns its memory, which starts uninitialised.
class TENSORHAUL_API Tensor {
 public:
  Tensor(DType dtype, Dims shape);

  DType dtype() const { return dtype_; }
  const Dims& shape() const { return shape_; }
  int64_t size_bytes() const;
  void* data() { return data_.get(); }
  const void* data() const { return data_.get(); }
  TensorView view() { return {data(), dtype_, shape_}; }
  ConstTensorView const_view() const { return {data(), dtype_, shape_}; }

 private:
  DType dtype_;
  Dims shape_;
  std::unique_ptr<std::byte[], void (*)(std::byte*)> data_;
};

}  // namespace tensorhaul
