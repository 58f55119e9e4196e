#include "tensorhaul/tree.h"

#include <algorithm>

#include "api/checkpoint_state.h"
#include "api/ties.h"
#include "catalog/value_tree.h"
#include "exec/locate.h"

namespace tensorhaul {

Value TreeOf(const Checkpoint& checkpoint) {
  const auto& saved = checkpoint.state().source->catalog.tree;
  const std::string& selected = checkpoint.state().selected;
  if (saved == nullptr || (checkpoint.state().is_composed && selected.empty())) {
    Value flat = Value::Dict();
    flat.items.reserve(2 * checkpoint.tensors().size());
    for (const TensorInfo& info : checkpoint.tensors()) {
      flat.Add(Value::String(info.name), Value::TensorNamed(info.name));
    }
    return flat;
  }
  const api::OpenedCheckpoint& source = *checkpoint.state().source;
  const bool dequantized = std::ranges::any_of(
      checkpoint.tensors(), [](const TensorInfo& info) { return !info.scheme.empty(); });
  Value tree = dequantized ? source.DequantizedTree() : *saved;
  if (!selected.empty()) tree = SelectSubtree(tree, selected);
  std::vector<std::string> names;
  for (const TensorInfo& info : checkpoint.tensors()) names.push_back(info.name);
  KeepTensors(tree, names);
  return tree;
}

std::map<std::string, Alias> AliasesOf(const Checkpoint& checkpoint, const JobOptions& job) {
  exec::ChunkFinder chunks;
  for (const views::LogicalTensor& tensor : checkpoint.state().tensors) chunks.Add(tensor);
  chunks.Locate(job);
  return api::FindAliases(checkpoint.state().tensors);
}

}  // namespace tensorhaul
