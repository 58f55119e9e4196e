#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace tensorhaul {

// How to find and understand a checkpoint.
struct SourceOptions {
  // Picks in a folder that holds several checkpoints: the name of a file or an index, or a glob
  // whose matches together are the checkpoint.
  std::string weights{};
  // Picks a Hugging Face variant, such as "fp16".
  std::string variant{};
  // Rows and columns of an FP8 block, used where the config gives none. The default is 128 x 128.
  std::optional<std::array<int64_t, 2>> block_size{};
  // Check each checksummed record that a read covers whole.
  bool verify = true;
};

}  // namespace tensorhaul
