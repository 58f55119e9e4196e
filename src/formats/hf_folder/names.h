#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tensorhaul::formats::hf_folder {

// What the name of a file in a model folder says about it.
struct WeightsName {
  enum class Kind { kSingle, kShard, kIndex };

  Kind kind = Kind::kSingle;
  std::string stem{};       // "model"
  std::string variant{};    // "fp16", or empty
  std::string extension{};  // "safetensors"
  // For a shard: the name with `*` for its number, and how many the series has.
  std::string series{};
  int64_t series_size = 0;

  // Whether a loader looks for this name by itself.
  bool is_standard() const;
  // Among several checkpoints in one folder, the lowest is meant.
  int precedence() const;
  // The stem under which its loader would look for the same weights in safetensors.
  std::string safetensors_stem() const;
};

// Nothing for a file that is neither weights nor an index of them.
std::optional<WeightsName> ParseWeightsName(std::string_view file_name);

// Weights, an index of them, or a file of a DCP folder.
bool IsCheckpointFileName(std::string_view file_name);

// One of those, or weights in a format that is not read.
bool IsAnyWeightsName(std::string_view file_name);

}  // namespace tensorhaul::formats::hf_folder
