#pragma once

#include <span>

#include "exec/integrity_check.h"
#include "exec/task_loop.h"
#include "plan/read_plan.h"

namespace tensorhaul::exec {

struct PlanOptions {
  bool check_records = false;
  bool fresh_memory = false;  // Nobody has touched the destinations yet.
  bool checks_begun = false;  // As for IntegrityCheck.
};

// Runs a plan on all of the job's threads, counts its progress, and checks what it read.
void RunPlan(plan::Plan plan, PlanOptions how, const JobOptions& options);

// The row-major bytes of a box of `tensor` as `dtype`, read on this thread into `buffer`, or found
// where they already lie in memory. `integrity` must expect the tensor.
std::span<const std::byte> ReadBox(const views::LogicalTensor& tensor, const Box& box, DType dtype,
                                   std::byte* buffer, const StepContext& step,
                                   IntegrityCheck& integrity);

// The same, but the bytes always end up in `out`; with `non_temporal`, past the cache.
void CopyBox(const views::LogicalTensor& tensor, const Box& box, DType dtype, std::byte* out,
             const StepContext& step, IntegrityCheck& integrity, bool non_temporal = false);

}  // namespace tensorhaul::exec
