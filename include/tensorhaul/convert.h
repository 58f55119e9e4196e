#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/format.h"
#include "tensorhaul/job.h"

namespace tensorhaul {

// How a mixture of experts is stored.
enum class ExpertLayout {
  kFused,  // experts.gate_up_proj [E, 2I, H], gate first, and experts.down_proj [E, H, I]
  kSplit,  // experts.N.gate_proj.weight, up_proj and down_proj; or w1, w3 and w2
};

// "fused" or "split", in any case.
TENSORHAUL_API ExpertLayout ParseExpertLayout(std::string_view name);

// Processes that write one output together, on a file system that they share.
struct Team {
  int rank = 0;
  int size = 1;
  // Gives each rank's message, in order, once all have called it. If one has failed or died, it
  // must throw or give fewer. A message holds no zero byte.
  std::function<std::vector<std::string>(const std::string& message)> all_gather{};
};

enum class Quantization {
  kFp8,  // E4M3 codes, and a float32 scale for each block of 128x128.
};

// "fp8", in any case.
TENSORHAUL_API Quantization ParseQuantization(std::string_view name);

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
  // Fuse or split the experts, after renaming.
  std::optional<ExpertLayout> experts{};
  // Dequantize, to `dequantize_dtype`, else the config's dtype, else bfloat16.
  bool dequantize = false;
  std::optional<DType> dequantize_dtype{};
  // Dequantize, and cast every floating tensor.
  std::optional<DType> dtype{};
  // Dequantize, then quantize the matrices that match no pattern of `keep`. With `default_keep`,
  // embeddings, norms, routers and the output head are left alone too.
  std::optional<Quantization> quantize{};
  std::vector<std::string> keep{};
  bool default_keep = true;
  int64_t max_shard_size = 5'000'000'000;
  // Replace an existing file or checkpoint.
  bool force = false;
  JobOptions job{};
  // Divides the output's files among processes, which all make the same call.
  std::optional<Team> team{};
  // How a framework's tensors become transformers', after `select`: a name such as "megatron", a
  // table's .json file, or "none". If it is empty and there is `config_from`, it is recognised.
  std::string layout{};
  // The folder of a PEFT LoRA, which is merged into the weights after the layout.
  std::filesystem::path merge_lora{};
};

struct QuantizationError {
  std::string name;
  // The Frobenius norm of the difference, over that of the weight.
  double relative_error = 0;
};

struct WriteResult {
  int64_t tensors = 0;
  int64_t bytes = 0;
  // What was left out or may surprise.
  std::vector<std::string> warnings{};
  // For each weight that `quantize` changed, the worst first.
  std::vector<QuantizationError> quantization_errors{};
  // The layout that was applied; empty if none.
  std::string layout{};
};

// The output appears whole or not at all, and everything that can be checked is checked before it
// is begun.
TENSORHAUL_API WriteResult Convert(const std::filesystem::path& source,
                                   const std::filesystem::path& destination,
                                   const ConvertOptions& options = {});

// The same for an open checkpoint, whose own source options count. One that was composed of views
// has no config unless `config_from` gives one, and its weights are written dequantized.
TENSORHAUL_API WriteResult ConvertCheckpoint(const Checkpoint& source,
                                             const std::filesystem::path& destination,
                                             const ConvertOptions& options = {});

}  // namespace tensorhaul
