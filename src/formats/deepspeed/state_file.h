#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "catalog/catalog.h"
#include "tensorhaul/value.h"

namespace tensorhaul::formats::deepspeed {

// One of the torch.save files of a step.
class StateFile {
 public:
  StateFile() = default;
  explicit StateFile(const io::Location& file);

  const std::string& path() const { return path_; }
  const Value& tree() const { return tree_; }
  const Value& operator[](std::string_view key) const;

  // Null if this value of the tree is no tensor.
  StoredPtr Find(const Value& leaf) const;
  // Throws, saying that the file lacks `what`, unless it is a tensor that can be read.
  StoredPtr At(const Value& leaf, std::string_view what) const;

 private:
  std::string path_;
  Value tree_;
  std::unordered_map<std::string, StoredPtr> tensors_;
};

struct Parameter {
  std::string name;
  Dims shape;
};

// Reads a dict of names and shapes, in its order. None is an empty one.
std::vector<Parameter> ParametersIn(const Value& shapes, const std::string& path);

}  // namespace tensorhaul::formats::deepspeed
