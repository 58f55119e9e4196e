#pragma once

#include <span>
#include <string>
#include <vector>

#include "api/opened_checkpoint.h"
#include "tensorhaul/internal/match.h"

// A layout between a checkpoint and the parameters that it is to fill, in either direction.
namespace tensorhaul::api {

// A quick test, which the usual load fails.
bool MayNeedLayout(const internal::Naming& naming, std::span<const views::LogicalTensor> tensors,
                   std::span<const internal::Parameter> parameters);

// Returns whether a layout has changed the tensors. Those that it has no rule for stay.
bool LayOutForLoad(std::vector<views::LogicalTensor>& tensors, const OpenedCheckpoint& source,
                   const internal::Naming& naming, std::span<const internal::Parameter> parameters,
                   std::vector<std::string>& warnings);

}  // namespace tensorhaul::api
