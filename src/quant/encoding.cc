#include "quant/encoding.h"

namespace tensorhaul::quant {

std::vector<StoredPtr> Encoding::stored() const {
  std::vector<StoredPtr> all;
  all.reserve(2);
  for (const StoredPtr* input :
       {&codes.tensor, &scales, &zeros.tensor, &group_index, &global_scale, &row_divisors}) {
    if (*input) all.push_back(*input);
  }
  if (nested) all.insert(all.end(), {nested->table, nested->scales});
  all.insert(all.end(), others.begin(), others.end());
  std::erase(all, nullptr);
  return all;
}

std::vector<const StoredTensor*> Encoding::inputs() const {
  std::vector<const StoredTensor*> all;
  for (const StoredPtr& tensor : stored()) all.push_back(tensor.get());
  return all;
}

Dims Encoding::grid() const {
  Dims cells = shape;
  for (size_t d = 0; d < cells.size(); ++d) cells[d] = CeilDiv(shape[d], block[d]);
  return cells;
}

}  // namespace tensorhaul::quant
