#pragma once

#include <span>
#include <string>
#include <vector>

#include "tensorhaul/inspect.h"

namespace tensorhaul::api {

// Tensors of one shape whose names differ only in the numbers between their dots.
struct LayerGroup {
  std::string name;  // "layers.{0-29}.mlp.weight"
  std::vector<const InspectedTensor*> members{};
  // For each member, the first of its numbers that is not the same in all; else 0.
  std::vector<int64_t> layers{};
};

enum class Grouping : uint8_t {
  kNone,     // Each tensor is a group by itself.
  kByDType,  // The members of a group have the same dtype and scheme.
  kAnyDType,
};

// The groups and their members keep the order of `tensors`, which must outlive them.
std::vector<LayerGroup> GroupLayers(std::span<const InspectedTensor> tensors, Grouping grouping);

// The model's tensors whose RMS is far from that of the others in their group, and its matrices of
// zeros, the farthest first. `select` is the subtree that was taken off their names.
std::vector<Outlier> FindOutliers(std::span<const InspectedTensor> tensors,
                                  const std::string& select);

}  // namespace tensorhaul::api
