// Where the local part of a pickled DTensor or ShardedTensor lies in the whole.

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "catalog/coverage.h"
#include "formats/torch/tensors.h"
#include "tensorhaul/internal/dtensor.h"

namespace tensorhaul::formats::torch {
namespace {

using pickle::Node;

// Bounds a split factor, and the boxes that one rank holds of one tensor.
constexpr int64_t kMaxPieces = 65536;

[[noreturn]] void FailMalformed(const std::string& path, std::string_view what) {
  Fail(ErrorKind::kCorrupt, path, "a distributed tensor has no valid {}", what);
}

// An axis has a size, or several that multiply to it. -1 if it has neither.
int64_t AxisSize(const Node& shape) {
  return shape.AsInt().value_or(
      CheckedByteCount(shape.AsDims().value_or(Dims{-1}), 1).value_or(-1));
}

// Each release of torch describes a mesh in its own way.
Dims MeshShape(const Node& mesh, const LocalReader& local) {
  const Node& layout = mesh["_layout"];
  if (!layout.is_object()) return local(mesh["mesh"]).shape;
  const bool by_axes = layout["axes"].is_sequence();
  const Node& axes = layout[by_axes ? "axes" : "shape"];
  if (!axes.is_sequence()) return {AxisSize(axes)};
  Dims shape;
  for (size_t i = 0; i < axes.items.size() && i <= kMaxRank; ++i) {
    shape.push_back(AxisSize(by_axes ? axes.at(i)["shape"] : axes.at(i)));
  }
  return shape;
}

// Nothing for a placement that is no mere choice of elements.
std::optional<Placement> ParsePlacement(const Node& node) {
  const auto dim = node["dim"].AsInt();
  const int64_t factor = node["split_factor"].AsInt().value_or(0);
  if (node.maker_name() == "Replicate") return Placement::Replicate();
  if (node.maker_name() == "Shard" && dim) return Placement::Shard(*dim);
  if (node.maker_name() == "_StridedShard" && dim && factor > 0 && factor <= kMaxPieces) {
    return Placement::StridedShard(*dim, factor);
  }
  return std::nullopt;
}

// The mesh axes that the spec lists, in the order in which they cut.
Dims ShardOrder(const Node& spec, size_t axes) {
  Dims order;
  for (size_t i = 0; i < axes; ++i) {
    const Node& entry = spec["shard_order"].at(i);
    if (!entry.is_object()) break;
    const Dims listed = entry.arguments().at(1).AsDims().value_or(Dims());
    order.insert(order.end(), listed.begin(), listed.end());
  }
  return order;
}

// Whether `part` gives values to `tensor`. If it cannot, `tensor` becomes unreadable too.
bool Contributes(const StoredTensor& part, StoredTensor& tensor, const std::string& path) {
  if (tensor.unreadable.empty()) tensor.unreadable = part.unreadable;
  if (!tensor.unreadable.empty() || part.chunks.empty()) return false;
  if (part.dtype != tensor.dtype) FailMalformed(path, "local dtype");
  return true;
}

}  // namespace

void AddDTensorChunks(StoredTensor& tensor, const Node& state, const LocalReader& local,
                      Container& container) {
  const std::string& path = container.path();
  const Node& slots = state.is_dict() ? state : state.at(1);
  const Node& spec = slots["_spec"];
  const Node& position = spec["mesh"]["_coordinate_on_dim"];
  const Dims mesh = MeshShape(spec["mesh"], local);
  if (position.kind == Node::Kind::kNone) return;  // This rank is outside the mesh.
  const Dims coordinate = position.AsDims().value_or(Dims());
  if (CheckedByteCount(mesh, 1).value_or(0) == 0 || coordinate.size() != mesh.size() ||
      spec["placements"].items.size() != mesh.size()) {
    FailMalformed(path, "mesh");
  }
  std::vector<Placement> placements;
  for (size_t axis = 0; axis < mesh.size(); ++axis) {
    const Node& node = spec["placements"].at(axis);
    const auto placement = ParsePlacement(node);
    if (!placement) {
      tensor.unreadable =
          fmt::format("its placement {} is not a plain sharding; redistribute it before saving",
                      Quoted(node.maker_name()));
      return;
    }
    const bool cuts = placement->kind != Placement::Kind::kReplicate;
    const int64_t rank = std::ssize(tensor.shape);
    if (cuts && (placement->dim < -rank || placement->dim >= rank))
      FailMalformed(path, "placement");
    container.ChargeInnerTensors(placement->split_factor);
    placements.push_back(*placement);
  }
  int64_t rank = 0;
  for (size_t axis = 0; axis < mesh.size(); ++axis) {
    if (coordinate[axis] < 0 || coordinate[axis] >= mesh[axis]) FailMalformed(path, "coordinate");
    rank = (rank * mesh[axis]) + coordinate[axis];
  }
  const Selection held =
      internal::HeldByDTensor(Sharding(mesh, placements, rank), ShardOrder(spec, mesh.size()))
          .Intervals(tensor.shape);
  const StoredTensor part = local(slots["_local_tensor"]);
  const Dims expected = SelectedShape(held);
  if (part.shape != expected && ElementCount(part.shape) + ElementCount(expected) > 0) {
    Fail(ErrorKind::kCorrupt, path,
         "a DTensor of shape {} has a local part of shape {}, but its placements give {}",
         FormatDims(tensor.shape), FormatDims(part.shape), FormatDims(expected));
  }
  if (!Contributes(part, tensor, path)) return;
  if (ElementCount(IntervalCounts(held)) > kMaxPieces) {
    Fail(ErrorKind::kUnsupported, path, "a rank holds over {} pieces of one tensor", kMaxPieces);
  }
  AddPieces(tensor, part.chunks[0], held);
}

void AddShardedTensorChunks(StoredTensor& tensor, const Node& state, const LocalReader& local,
                            Container& container) {
  const std::string& path = container.path();
  if (!state.at(0).is_sequence()) FailMalformed(path, "list of shards");
  std::set<Dims> origins;
  for (const Node* shard : state.at(0).items) {
    StoredTensor part = local((*shard)["tensor"]);
    const auto origin = (*shard)["metadata"]["shard_offsets"].AsDims();
    if (!origin || origin->size() != part.shape.size() ||
        (*shard)["metadata"]["shard_sizes"].AsDims() != part.shape) {
      FailMalformed(path, "shard");
    }
    if (!Contributes(part, tensor, path)) continue;
    // torch forbids it, and each repeat would have its bytes compared with the first's.
    if (!origins.insert(*origin).second) FailMalformed(path, "list of shards");
    tensor.chunks.emplace_back(std::move(part.chunks[0])).box.origin = *origin;
  }
}

}  // namespace tensorhaul::formats::torch
