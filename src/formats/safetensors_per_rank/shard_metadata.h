#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "catalog/catalog.h"
#include "tensorhaul/sharding.h"

// The folder that `shard` writes: one safetensors file for each rank, whose metadata says where in
// the whole its tensors lie. See docs/formats/sharded.md.
namespace tensorhaul::formats::safetensors_per_rank {

inline constexpr std::string_view kMetadataKey = "tensorhaul.shard";
// The most that the file names can count.
inline constexpr int64_t kMaxRanks = 99'999;

std::string FileName(int64_t rank, int64_t ranks);
bool IsFileName(std::string_view name);

// Builds the value of kMetadataKey for one file.
class ShardMetadata {
 public:
  ShardMetadata(const std::vector<std::string>& mesh_names, const Dims& mesh, int64_t rank);

  // For each tensor that the file does not hold whole.
  void Add(std::string_view name, const Dims& shape, const Selection& selection);
  std::string Dump() const { return json_.Dump(); }

 private:
  Json json_ = Json::Object();
};

// Joins the ranks' files into one checkpoint. Throws if one is missing or is of another run.
Catalog OpenFolder(const io::Location& folder);
// The same from files that are open already, in rank order.
Catalog Join(std::span<const io::SourcePtr> files, const std::string& path);

// For a rank's file that is opened alone: warns that its tensors are parts.
void NoteLoneFile(Catalog& catalog, const std::string& path);

}  // namespace tensorhaul::formats::safetensors_per_rank
