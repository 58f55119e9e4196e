#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorhaul/convert.h"
#include "tensorhaul/export.h"
#include "tensorhaul/sharding.h"

namespace tensorhaul {

// How to divide a checkpoint among the ranks of a mesh.
struct TENSORHAUL_API ShardPlan {
  Dims mesh{};
  std::vector<std::string> mesh_names{};
  // A pattern, and a placement for each mesh dimension. The first rule that matches a tensor
  // counts, each must count for some, and the other tensors are replicated.
  std::vector<std::pair<std::string, std::vector<Placement>>> rules{};

  // From a mesh such as "dp=2,tp=4" and a file such as {"*.q_proj.weight": {"tp": "Shard(0)"}}.
  static ShardPlan Read(std::string_view mesh, const std::filesystem::path& file);
};

// Writes a folder with one safetensors file for each rank, reading the source once. The folder
// opens as one checkpoint again. The patterns match the names that `options` give.
TENSORHAUL_API WriteResult Shard(const std::filesystem::path& source,
                                 const std::filesystem::path& destination, const ShardPlan& plan,
                                 const ConvertOptions& options = {});

}  // namespace tensorhaul
