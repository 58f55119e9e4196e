#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/flat_map.h"
#include "jobs/source.h"
#include "tensorhaul/checkpoint.h"

struct tensorhaul::Checkpoint::State {
  State(std::shared_ptr<const jobs::Source> opened, std::vector<views::LogicalTensor> logical,
        bool composed);

  // Null if there is no such tensor.
  const views::LogicalTensor* Find(std::string_view name) const;

  std::shared_ptr<const jobs::Source> source;
  std::filesystem::path path;
  std::vector<views::LogicalTensor> tensors;
  // The tensors were picked or renamed, so the source's tree and stored form are not theirs.
  bool is_composed;
  std::vector<TensorInfo> infos;  // In the same order.
  FlatMap<std::string_view, size_t> positions;
};

namespace tensorhaul::jobs {

Checkpoint CheckpointOf(Source source, bool dequantize);
// `source` gives the path for messages, and says whether to verify.
Checkpoint Composed(std::shared_ptr<const Source> source,
                    std::vector<views::LogicalTensor> tensors);

// Says that the tensor is missing, and names those that the user may have meant if `suggest`.
std::string NoSuchTensor(const Checkpoint::State& state, std::string_view name, bool suggest);

// Throws one error that lists all the problems.
[[noreturn]] void FailAll(ErrorKind kind, const std::string& path,
                          const std::vector<std::string>& problems);

}  // namespace tensorhaul::jobs
