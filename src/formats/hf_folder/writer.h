#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "catalog/file_layout.h"
#include "io/store.h"

namespace tensorhaul::formats::hf_folder {

struct FolderStyle {
  std::string stem = "model";
  // In bytes of tensors. A larger tensor, with the rest of its group, gets a shard to itself.
  int64_t max_shard_size = 0;
  std::map<std::string, std::string> metadata{};
  // For the index; quantized weights count once for each value.
  int64_t parameters = 0;
  Json index_metadata{};  // What the index says besides its totals.
};

// The shards, which take the specs in order, and their index. Errors name `path`.
Layout LayOut(std::span<const TensorSpec> specs, const FolderStyle& style, const std::string& path);

struct SideFiles {
  std::vector<std::string> copied;   // Paths relative to the folder.
  std::vector<std::string> skipped;  // Other weights, which would contradict a converted model.
};

// What accompanies the weights and the config in a model's folder: the tokenizer, code, cards.
SideFiles ListSideFiles(const io::Location& folder);

}  // namespace tensorhaul::formats::hf_folder
