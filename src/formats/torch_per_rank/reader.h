#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "catalog/catalog.h"

// Checkpoints of which each rank wrote its own torch.save file.
namespace tensorhaul::formats::torch_per_rank {

// The parts of "model_world_size_8_rank_3.pt".
struct FileName {
  std::string stem;
  int64_t world_size = 0;
  int64_t rank = 0;

  static std::optional<FileName> Parse(std::string_view name);
  std::string OfRank(int64_t other) const;
};

// The set of files in `folder` that `member` belongs to. A missing rank is an error.
Catalog OpenSet(const io::Location& folder, const FileName& member);

// The folder's only set, or else the one called "model".
Catalog OpenFolder(const io::Location& folder);

// Merges files, given in rank order, by the placements that they record.
Catalog Merge(std::span<const io::SourcePtr> files, const std::string& path);

}  // namespace tensorhaul::formats::torch_per_rank
