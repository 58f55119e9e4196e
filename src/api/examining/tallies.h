#pragma once

#include <span>
#include <string>
#include <vector>

#include "exec/integrity_check.h"
#include "kernels/measure.h"
#include "views/logical.h"

namespace tensorhaul::api {

// Empty if it can be read.
std::string WhyUnreadable(const views::LogicalTensor& tensor);

// Whether it repeats its stored elements along a dimension. Its chunks must have been located.
bool IsExpanded(const views::LogicalTensor& tensor);

// Reads each tensor once, within the job's budget. The chunks must have been located. An expanded
// tensor costs only what it stores. `integrity` is finished afterwards.
std::vector<kernels::Tally> TallyTensors(std::span<const views::LogicalTensor* const> tensors,
                                         exec::IntegrityCheck& integrity, const JobOptions& job);

}  // namespace tensorhaul::api
