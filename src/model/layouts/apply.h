#pragma once

#include <span>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "model/layouts/table.h"
#include "views/logical.h"

// Takes tensors through a layout's table. Names are matched without what wrappers have added. No
// data moves, and errors have no path.
namespace tensorhaul::model {

struct LaidOut {
  std::vector<views::LogicalTensor> made{};
  // These three are under their own names.
  std::vector<views::LogicalTensor> dropped{};
  std::vector<views::LogicalTensor> dropped_if_zero{};
  std::vector<views::LogicalTensor> unused{};
};

// Null if the table has no rule for a tensor of the framework.
const LayoutRule* RuleFor(const LayoutTable& table, std::string_view name);

// From the framework's tensors to transformers'.
LaidOut ApplyLayout(const LayoutTable& table, const Json& config,
                    std::vector<views::LogicalTensor> tensors);

// Makes those of the `wanted` tensors of the framework that transformers' can give. Zeros stand
// for what would be dropped if it were zero.
LaidOut ApplyLayoutBackwards(const LayoutTable& table, const Json& config,
                             std::span<const views::LogicalTensor> tensors, const Listing& wanted);

}  // namespace tensorhaul::model
