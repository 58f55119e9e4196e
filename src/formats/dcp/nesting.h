#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/containers/pickle/reader.h"
#include "tensorhaul/value.h"

namespace tensorhaul::formats::dcp {

// Rebuilds the tree that DCP's planner flattened.
class Nesting {
 public:
  explicit Nesting(int64_t entries) : gaps_left_((int64_t{1} << 16) + (2 * entries)) {}

  // `path` is the name's entry in planner_data. Without a valid one, the name is a top-level key.
  void Add(const std::string& name, const pickle::Node& path, Value value);
  Value Finish();

 private:
  struct Branch {
    enum class Kind { kUnused, kLeaf, kDict, kList };
    Kind kind = Kind::kUnused;
    Value leaf{};
    std::vector<std::pair<Value, Branch*>> children{};
    std::unordered_map<std::string, Branch*> by_key{};
  };

  // Null if the path leads through a leaf, or takes a dict for a list.
  Branch* Descend(const pickle::Node& path);
  static Value Collapse(Branch& branch);

  Branch root_{Branch::Kind::kDict};
  std::deque<Branch> branches_;
  // A list's items may come in any order, but its gaps must not add up without bound.
  int64_t gaps_left_;
};

}  // namespace tensorhaul::formats::dcp
