#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/job.h"

namespace tensorhaul {

// With the defaults nothing is lost, and quantized tensors stay as stored. Patterns match whole
// logical names; their `*` takes any characters.
struct ConvertOptions {
  SourceOptions source{};
  // Keep only the tensors that match one of these; all, if there are none. Each must match some.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  // Rules such as "model.*=transformer.*", each applied to the result of those before it.
  std::vector<std::string> rename{};
  // Dequantize, to `dequantize_dtype`, else the config's dtype, else bfloat16.
  bool dequantize = false;
  std::optional<DType> dequantize_dtype{};
  // Dequantize, and cast every floating tensor.
  std::optional<DType> dtype{};
  int64_t max_shard_size = 5'000'000'000;
  // Replace an existing file or checkpoint.
  bool force = false;
  JobOptions job{};
};

struct WriteResult {
  int64_t tensors = 0;
  int64_t bytes = 0;
  // What was left out or may surprise.
  std::vector<std::string> warnings{};
};

// Writes one file if `destination` ends in ".safetensors", else a Hugging Face folder. The output
// appears whole or not at all, and everything that can be checked is checked before it is begun.
TENSORHAUL_API WriteResult Convert(const std::filesystem::path& source,
                                   const std::filesystem::path& destination,
                                   const ConvertOptions& options = {});

}  // namespace tensorhaul
