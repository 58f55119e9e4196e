#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "catalog/file_layout.h"
#include "exec/integrity_check.h"
#include "exec/task_loop.h"
#include "views/logical.h"

namespace tensorhaul::exec {

// Makes the bytes of one or more output tensors, in steps that any thread may run in any order.
class Producer {
 public:
  // Hands over bytes of output number `output`, at a byte offset within that tensor.
  using Emit = std::function<void(size_t output, int64_t offset, std::span<const std::byte>)>;

  virtual ~Producer() = default;

  virtual std::vector<TensorSpec> specs() const = 0;
  // The tensor that it reads, all of it.
  virtual const views::LogicalTensor& input() const = 0;
  // Returns the number of steps, none of which may hold more than `budget` bytes.
  virtual int64_t Divide(int64_t budget) = 0;
  // The part of the input that a step reads.
  virtual Box BoxOf(int64_t step) const = 0;
  // The steps together emit each byte of each output once.
  virtual void Produce(int64_t step, const StepContext& context, IntegrityCheck& integrity,
                       const Emit& emit) = 0;
};

using Producers = std::vector<std::unique_ptr<Producer>>;

// Produces a tensor's values as `dtype`, under its own name.
std::unique_ptr<Producer> ProduceTensor(views::LogicalTensor tensor, DType dtype,
                                        int64_t group = 0);

// All outputs of all producers, in order: what a layout's slots index.
std::vector<TensorSpec> SpecsOf(const Producers& producers);

}  // namespace tensorhaul::exec
