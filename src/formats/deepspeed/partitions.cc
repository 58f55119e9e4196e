#include "formats/deepspeed/partitions.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "formats/deepspeed/flat_vector.h"

namespace tensorhaul::formats::deepspeed {
namespace {

constexpr std::string_view kMastersOfStage3 = "fp32_flat_groups";
constexpr std::string_view kMastersOfStage2 = "single_partition_of_fp32_groups";

const Value& ZeroState(const StateFile& optimizer, std::string_view key) {
  return EntryOf(optimizer["optimizer_state_dict"], key);
}

const Value& ItemOf(const Value& list, size_t index) {
  static const Value kNone;
  return index < list.items.size() ? list.items[index] : kNone;
}

[[noreturn]] void FailMisfit(const StateFile& file, std::string_view how) {
  Fail(ErrorKind::kCorrupt, file.path(),
       "its partitions do not fit the model's parameters: {}; are the files of different runs?",
       how);
}

// Stages 1 and 2 cut each group's vector, wherever that falls.
void AddGroup(const std::vector<Parameter>& group, size_t number,
              std::span<const StateFile> optimizers, std::vector<StoredTensor>& tensors) {
  FlatVector vector;
  for (const StateFile& file : optimizers) {
    vector.Append(file.At(ItemOf(ZeroState(file, kMastersOfStage2), number),
                          fmt::format("the masters of group {}", number)));
  }
  const Value& paddings = ItemOf(ZeroState(optimizers[0], "param_alignment_paddings"), number);
  for (size_t i = 0; i < group.size(); ++i) {
    const int64_t count = ElementCount(group[i].shape);
    if (count > vector.left())
      FailMisfit(optimizers[0], "they end within " + Quoted(group[i].name));
    vector.MoveInto(
        tensors.emplace_back(StoredTensor{group[i].name, vector.dtype(), group[i].shape}), 0,
        count);
    vector.Skip(std::max<int64_t>(ItemOf(paddings, i).integer, 0));
  }
  // A group is padded to a multiple of twice the ranks.
  if (vector.left() >= 2 * std::ssize(optimizers)) {
    FailMisfit(optimizers[0],
               fmt::format("group {} has {} more", number, Counted(vector.left(), "element")));
  }
}

// Stage 3 gives each rank an equal piece of each parameter, and pads the last ones.
StoredTensor JoinEqualPieces(const Parameter& parameter, std::span<FlatVector> ranks,
                             std::span<const StateFile> files) {
  StoredTensor tensor{parameter.name, ranks[0].dtype(), parameter.shape};
  const int64_t count = ElementCount(parameter.shape);
  const int64_t piece = CeilDiv(count, std::ssize(ranks));
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].left() < piece || ranks[rank].dtype() != tensor.dtype) {
      FailMisfit(files[rank], "they lack a piece of " + Quoted(parameter.name));
    }
    const int64_t first = std::min(static_cast<int64_t>(rank) * piece, count);
    const int64_t used = std::min(piece, count - first);
    ranks[rank].MoveInto(tensor, first, used);
    ranks[rank].Skip(piece - used);
  }
  return tensor;
}

void CheckUsedUp(std::span<const FlatVector> ranks, std::span<const StateFile> files) {
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].left() == 0) continue;
    FailMisfit(files[rank],
               fmt::format("they have {} more", Counted(ranks[rank].left(), "element")));
  }
}

}  // namespace

int64_t PartitionCount(const StateFile& optimizer) {
  const Value& counts = ZeroState(optimizer, "partition_count");
  const int64_t count = counts.items.empty() ? counts.integer : counts.items[0].integer;
  if (count < 1)
    Fail(ErrorKind::kCorrupt, optimizer.path(), "does not say how many ranks there are");
  if (std::ranges::any_of(counts.items, [&](const Value& own) { return own.integer != count; })) {
    Fail(ErrorKind::kUnsupported, optimizer.path(),
         "its groups are cut among different ranks, as under expert parallelism, which tensorhaul "
         "does not join");
  }
  return count;
}

std::vector<StoredTensor> JoinMasters(const Groups& groups, std::span<const StateFile> optimizers) {
  std::vector<StoredTensor> tensors;
  // The stage itself is not always recorded.
  if (ZeroState(optimizers[0], kMastersOfStage3).kind == Value::Kind::kNone) {
    if (ZeroState(optimizers[0], kMastersOfStage2).items.size() != groups.size()) {
      FailMisfit(optimizers[0],
                 fmt::format("the model has {}", Counted(std::ssize(groups), "group")));
    }
    for (size_t g = 0; g < groups.size(); ++g) AddGroup(groups[g], g, optimizers, tensors);
    return tensors;
  }
  std::vector<FlatVector> ranks(optimizers.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Value& group : ZeroState(optimizers[rank], kMastersOfStage3).items) {
      ranks[rank].Append(optimizers[rank].At(group, "the masters of a group"));
    }
  }
  for (const std::vector<Parameter>& group : groups) {
    for (const Parameter& one : group) tensors.push_back(JoinEqualPieces(one, ranks, optimizers));
  }
  CheckUsedUp(ranks, optimizers);
  return tensors;
}

std::vector<StoredTensor> JoinFrozen(std::span<const StateFile> models) {
  std::vector<StoredTensor> tensors;
  for (const Parameter& one : ParametersIn(models[0]["frozen_param_shapes"], models[0].path())) {
    std::vector<FlatVector> ranks(models.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank].Append(models[rank].At(EntryOf(models[rank]["frozen_param_fragments"], one.name),
                                         "its piece of " + Quoted(one.name)));
    }
    tensors.push_back(JoinEqualPieces(one, ranks, models));
    CheckUsedUp(ranks, models);
  }
  return tensors;
}

StoredTensor UniversalMaster(const Parameter& parameter, const StateFile& file) {
  FlatVector vector;
  vector.Append(file.At(file.tree().is_dict() ? file["param"] : file.tree(), "a parameter"));
  const int64_t count = ElementCount(parameter.shape);
  if (vector.left() != count) {
    Fail(ErrorKind::kCorrupt, file.path(), "has {}, but parameter {} has shape {}",
         Counted(vector.left(), "element"), Quoted(parameter.name), FormatDims(parameter.shape));
  }
  StoredTensor tensor{parameter.name, vector.dtype(), parameter.shape};
  vector.MoveInto(tensor, 0, count);
  return tensor;
}

}  // namespace tensorhaul::formats::deepspeed
