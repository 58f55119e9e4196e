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

enum class Format {
  kSafetensors,  // One file if the name ends in ".safetensors", else a Hugging Face folder.
  kTorch,        // A torch.save file.
  kDcp,          // A folder of torch.distributed.checkpoint.
};

// "safetensors", "torch" or "dcp", in any case.
TENSORHAUL_API Format ParseFormat(std::string_view name);

// With the defaults nothing is lost, and quantized tensors stay as stored. Patterns match whole
// logical names; their `*` takes any characters.
struct ConvertOptions {
  SourceOptions source{};
  // If absent: kTorch for a name that ends in ".pt", ".pth", ".bin" or ".pkl", else kSafetensors.
  std::optional<Format> format{};
  // Keep only the subtree at this dotted path, and take the path off its names.
  std::string select{};
  // A model's folder, whose config.json and side files the output gets.
  std::filesystem::path config_from{};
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

// The output appears whole or not at all, and everything that can be checked is checked before it
// is begun.
TENSORHAUL_API WriteResult Convert(const std::filesystem::path& source,
                                   const std::filesystem::path& destination,
                                   const ConvertOptions& options = {});

}  // namespace tensorhaul
