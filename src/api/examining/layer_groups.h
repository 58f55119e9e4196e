#pragma once

#include <span>
#include <string>
#include <vector>

#include "tensorhaul/inspect.h"

namespace tensorhaul::api {

// Tensors of one dtype, shape and scheme whose names differ only in the numbers between their dots.
struct LayerGroup {
  std::string name;  // "layers.{0-29}.mlp.weight"
  std::vector<const InspectedTensor*> members{};
  // For each member, the first of its numbers that is not the same in all; else 0.
  std::vector<int64_t> layers{};
};

// The groups and their members keep the order of `tensors`, which must outlive them. Without
// `fold`, each tensor is a group by itself.
std::vector<LayerGroup> GroupLayers(std::span<const InspectedTensor> tensors, bool fold = true);

// The model's tensors whose RMS is far from that of the others in their group, the farthest first.
// `select` is the subtree that was taken off their names.
std::vector<Outlier> FindOutliers(std::span<const InspectedTensor> tensors,
                                  const std::string& select);

}  // namespace tensorhaul::api
