#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "views/logical.h"

namespace tensorhaul::model {

// A reshape, a transpose and a reshape, written as einops does: "(heads half 2) ... -> (heads 2
// half) ...". An axis whose name is no size takes what the others of its dimension leave. Errors
// have no path.
class Rearrangement {
 public:
  explicit Rearrangement(std::string text);

  Rearrangement Reversed() const;
  views::LogicalTensor Apply(views::LogicalTensor tensor, const Json& config) const;

 private:
  // For each dimension, the axes that it is made of.
  using Side = std::vector<std::vector<std::string>>;

  Side Parse(std::string_view side);
  Dims SizesOfAxes(const views::LogicalTensor& tensor, const Json& config) const;

  std::string text_;
  Side from_;
  Side to_;
  int ellipses_ = 0;
};

}  // namespace tensorhaul::model
