#pragma once

#include <map>
#include <string>
#include <vector>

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
  std::map<std::string, std::string> key_types{};  // As a Catalog has them.
  std::vector<std::string> respelled{};            // The dicts with keys that are no strings.
};

// Flattens a tree as torch's default planner does. DCP has no place for the attributes of a tensor
// or a dict, so those of `tensors` that would be lost get top-level keys.
FlatTree Flatten(const Value& tree, const std::vector<std::string>& tensors);

}  // namespace tensorhaul::formats::dcp
