#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "catalog/catalog.h"

namespace tensorhaul::quant {

// What a checkpoint says about its quantization.
struct Config {
  // As `quantization_config` in config.json has it; null if there is none anywhere.
  Json json;
  std::string path;    // Where it came from.
  std::string method;  // `quant_method` in lower case; "unnamed" if a config has none.
  // What weights dequantize to by default: the model's dtype, else bfloat16.
  DType dtype = DType::kBF16;
  // The method whose tensors it has: "gptq" or "awq" for AutoRound, "modelopt" for "modelopt_fp4".
  std::string family{};
  // The model is GPT-2 or its kin, whose projections are Conv1D modules of shape [in, out].
  bool has_conv1d = false;

  // Looks in the file's own metadata, then in config.json, then in the files that tools put beside
  // it, and last in Mistral's params.json.
  static Config Find(const Catalog& catalog);

  // The value of `key` in lower case; empty unless it is a string.
  std::string Word(std::string_view key) const;
};

// A string in lower case; empty for any other value.
std::string Word(const Json& value);

bool IsAutoRound(const Config& config);
// Which tensors an AutoRound model has, such as "auto_round:auto_gptq". May be empty.
std::string AutoRoundPacking(const Config& config);

// Where ComfyUI lists its layers' formats in a file's metadata.
inline constexpr const char* kComfyMetadataKey = "_quantization_metadata";

// Whether a file beside the weights describes their quantization.
bool IsConfigFileName(std::string_view name);

// Removes every trace of quantization from a model's config, or from a file's metadata.
void EraseFromModelConfig(Json& model_config);
void EraseFromMetadata(std::map<std::string, std::string>& metadata);

// Stores the config in a file's metadata, for an output that has no config.json.
void Embed(const Config& config, std::map<std::string, std::string>& metadata);

// The quantization config inside a model's, or null.
Json* FindInModelConfig(Json& model_config);
// MLX keeps its config under two keys. This brings the second up to date with the first.
void UpdateSecondCopy(Json& model_config);

}  // namespace tensorhaul::quant
