#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "catalog/catalog.h"

// What names alone say about tensors, whichever program wrote them.
namespace tensorhaul::quant {

// Whether this part of a name has a word for a scale or a zero point.
bool IsLikeScale(std::string_view part);

// The name that a tensor of codes, or a telltale companion, would have as a plain weight.
std::string LogicalName(const StoredTensor& tensor);

// A weight, and a tensor in its module that may be its scale though the name does not say so.
struct Lookalike {
  const StoredTensor* weight;
  const StoredTensor* scale;
};

// Finds the FP8 weights among `codes` that have a wider float in their module which is no bias, and
// has one value for the weight, or for each of its rows, columns or blocks.
std::vector<Lookalike> FindLookalikes(const std::vector<const StoredPtr*>& codes,
                                      const std::vector<const StoredPtr*>& tensors);

// Finds the tensors that seem to go with a weight: those whose names continue its name, and those
// in its module.
class Companions {
 public:
  // The tensors must outlive this.
  explicit Companions(const std::vector<const StoredPtr*>& tensors);

  // Something like a scale of `codes`, or null.
  StoredPtr ScaleOf(const StoredTensor& codes) const;
  // That, or anything else in their module that may change what they mean, such as an offset.
  StoredPtr AnyOf(const StoredTensor& codes) const;
  // All companions of a weight. Each is handed out about once, so the total work is linear.
  std::vector<StoredPtr> Take(const std::string& weight);

 private:
  struct Entry {
    StoredPtr scale;  // The first that is like one.
    std::vector<StoredPtr> all;
  };
  using Index = std::unordered_map<std::string_view, Entry>;

  Index by_weight_;
  Index by_module_;
  // The tensors of a dict of scales, which have the names of their weights.
  std::unordered_map<std::string_view, StoredPtr> in_parallel_;
};

}  // namespace tensorhaul::quant
