#include "views/low_rank.h"

#include <algorithm>

namespace tensorhaul::views {

int64_t LowRankSum::block_lines() const {
  constexpr int64_t kRows = 32;
  // The length of even one column takes a read of every row.
  return lengths && lengths->axis == 1 ? base.shape[1] : kRows;
}

std::vector<const LogicalTensor*> LowRankSum::adapter() const {
  std::vector<const LogicalTensor*> inputs = {&left, &right};
  if (lengths) inputs.push_back(&lengths->values);
  return inputs;
}

LogicalTensor Computed(LowRankSum sum) {
  if (sum.lengths) {
    const int64_t blocks = CeilDiv(sum.base.shape[sum.lengths->axis], sum.block_lines());
    sum.factors = std::vector<LowRankSum::Factors>(blocks);
  }
  const auto shared = std::make_shared<const LowRankSum>(std::move(sum));
  const LogicalTensor& base = shared->base;
  LogicalTensor tensor = LogicalTensor::Of(base.name, base.dtype, Leaf{.sum = shared});
  tensor.role = base.role;
  tensor.scheme = base.scheme;
  tensor.stored = base.stored;
  for (const LogicalTensor* input : shared->adapter()) {
    tensor.stored.insert(tensor.stored.end(), input->stored.begin(), input->stored.end());
  }
  return tensor;
}

bool IsComputed(const LogicalTensor& tensor) {
  return std::ranges::any_of(tensor.parts,
                             [](const Part& part) { return part.leaf.sum != nullptr; });
}

}  // namespace tensorhaul::views
