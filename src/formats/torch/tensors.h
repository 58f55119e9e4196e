#pragma once

#include <optional>

#include "catalog/catalog.h"
#include "formats/torch/container.h"

namespace tensorhaul::formats::torch {

// The global that stands for a value which the reader left out. It cannot be written.
inline constexpr std::string_view kOmitted = "tensorhaul:omitted";

// A tensor as one file holds it. It has no name yet.
struct SavedTensor {
  StoredTensor stored{};
  // A DTensor or ShardedTensor: the chunks are one rank's, and have not been checked to cover it.
  bool is_shard = false;
  bool is_parameter = false;
  bool requires_grad = false;
  // The Python attributes that were set on it, or null. Lives as long as the container.
  const pickle::Node* state = nullptr;
};

// The tensor that a node of the container's document rebuilds, or nothing if it is no tensor.
// Its chunks lie within their storages. Throws if the node is malformed.
std::optional<SavedTensor> FindTensor(Container& container, const pickle::Node& node,
                                      int depth = 0);

// The dtype that a global such as torch.bfloat16 names. If it is not one of ours, the tensor
// becomes unreadable.
void SetDType(StoredTensor& tensor, const pickle::Node& dtype, const std::string& path);
// Throws unless `size` is a valid shape for the tensor's dtype.
void SetShape(StoredTensor& tensor, const pickle::Node& size, const std::string& path);

// Each adds one rank's chunks to a tensor that has its global shape. `local` reads a local tensor.
using LocalReader = std::function<StoredTensor(const pickle::Node&)>;
void AddDTensorChunks(StoredTensor& tensor, const pickle::Node& state, const LocalReader& local,
                      Container& container);
void AddShardedTensorChunks(StoredTensor& tensor, const pickle::Node& state,
                            const LocalReader& local, Container& container);

}  // namespace tensorhaul::formats::torch
