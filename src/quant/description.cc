#include "quant/description.h"

namespace tensorhaul::quant {

std::vector<const formats::StoredTensor*> Description::inputs() const {
  std::vector<const formats::StoredTensor*> all = {
      codes.tensor.get(), scales.get(), zeros.tensor.get(), group_index.get(), global_scale.get()};
  if (nested) all.insert(all.end(), {nested->table.get(), nested->scales.get()});
  for (const formats::StoredPtr& other : others) all.push_back(other.get());
  std::erase(all, nullptr);
  return all;
}

Dims Description::grid() const {
  Dims cells = shape;
  for (size_t d = 0; d < cells.size(); ++d) cells[d] = CeilDiv(shape[d], block[d]);
  return cells;
}

}  // namespace tensorhaul::quant
