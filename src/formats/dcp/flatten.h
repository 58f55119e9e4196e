#pragma once

#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "tensorhaul/value.h"

namespace tensorhaul::formats::dcp {

// A tensor, or a value that DCP stores whole, as a bytes item.
struct FlatItem {
  std::string name;
  std::vector<Value> path;  // Strings for dict keys, integers for list indices.
  Value value;              // A tensor has no flags and no attributes.
};

struct FlatTree {
  std::vector<FlatItem> items{};
  LostTypes lost_types{};
  std::vector<std::string> respelled{};  // The dicts with keys that are no strings.
};

// Flattens a tree as torch's default planner does. DCP has no place for the attributes of a tensor
// or a dict, so those of `tensors` that would be lost get top-level keys. The `integer` of a
// tensor's node may say what it was in Python: 1 for an ndarray, and 2 for a DTensor.
FlatTree Flatten(const Value& tree, const std::vector<std::string>& tensors);

}  // namespace tensorhaul::formats::dcp
