#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "views/logical.h"

namespace tensorhaul::model {

// A base's tensors, found by the names that they have in a live model. transformers moves the
// parts of many models as it loads them, so those need not be the names in the files.
class BaseWeights {
 public:
  explicit BaseWeights(std::vector<views::LogicalTensor> tensors);

  // Null if there is none. Throws an Error without a path if several fit equally well. The result
  // lasts, and all but its name may be changed.
  views::LogicalTensor* Find(const std::string& name);
  views::LogicalTensor& Add(views::LogicalTensor tensor);

  std::deque<views::LogicalTensor>& all() { return tensors_; }

 private:
  using Index = std::unordered_map<std::string, std::vector<views::LogicalTensor*>>;

  void IndexLoosely(views::LogicalTensor& tensor);

  std::deque<views::LogicalTensor> tensors_;
  Index by_name_;
  // These are made when a name is first missed.
  Index by_loose_name_;
  Index by_ending_;
};

}  // namespace tensorhaul::model
