#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "api/opened_checkpoint.h"
#include "base/flat_map.h"
#include "tensorhaul/checkpoint.h"

struct tensorhaul::Checkpoint::State {
  State(std::shared_ptr<const api::OpenedCheckpoint> opened,
        std::vector<views::LogicalTensor> logical, bool composed);

  // Null if there is no such tensor.
  const views::LogicalTensor* Find(std::string_view name) const;

  std::shared_ptr<const api::OpenedCheckpoint> source;
  std::filesystem::path path;
  std::vector<views::LogicalTensor> tensors;
  // The tensors were picked or renamed, so the source's tree and stored form are not theirs.
  bool is_composed;
  // If they are all of the source's under this dotted path, the tree is what lies there.
  std::string selected;
  std::vector<TensorInfo> infos;  // In the same order.
  FlatMap<std::string_view, size_t> positions;
};

namespace tensorhaul::api {

Checkpoint CheckpointOf(OpenedCheckpoint source, bool dequantize);
// `source` gives the path for messages, and says whether to verify.
Checkpoint Composed(std::shared_ptr<const OpenedCheckpoint> source,
                    std::vector<views::LogicalTensor> tensors);

// Says that the tensor is missing, and names those that the user may have meant if `suggest`.
std::string NoSuchTensor(const Checkpoint::State& state, std::string_view name, bool suggest);

// Throws one error that lists all the problems.
[[noreturn]] void FailAll(ErrorKind kind, const std::string& path,
                          const std::vector<std::string>& problems);

}  // namespace tensorhaul::api
