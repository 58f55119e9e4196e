#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "tensorhaul/convert.h"
#include "tensorhaul/export.h"
#include "tensorhaul/tensor.h"
#include "tensorhaul/value.h"

namespace tensorhaul {

struct NamedTensor {
  std::string name;
  ConstTensorView view;  // Strides may be zero, but not negative.
};

struct SaveOptions {
  // If absent, chosen as Convert does. But a name that ends in ".ckpt" or ".pth.tar" asks for
  // kTorch unless a folder has it, and a torch.save file of any name is replaced by another.
  std::optional<Format> format{};
  // For the safetensors header.
  std::map<std::string, std::string> metadata{};
  int64_t max_shard_size = 5'000'000'000;
  JobOptions job{};
  // Casts the tensors of 16-, 32- and 64-bit floats.
  std::optional<DType> dtype{};
  // For a Hugging Face folder: a model's folder, whose config and side files it gets.
  std::filesystem::path config_from{};
};

// The format that Save would write there now.
TENSORHAUL_API Format FormatToSave(const std::filesystem::path& destination,
                                   const SaveOptions& options = {});

// Writes tensors from memory. Replaces an existing checkpoint, atomically.
TENSORHAUL_API WriteResult Save(std::span<const NamedTensor> tensors,
                                const std::filesystem::path& destination,
                                const SaveOptions& options = {});

// Writes a tree, whose kTensor values name `tensors`. In the output each is named by its path.
// safetensors holds nothing but tensors, so there any other value is an error.
TENSORHAUL_API WriteResult Save(const Value& tree, std::span<const NamedTensor> tensors,
                                const std::filesystem::path& destination,
                                const SaveOptions& options = {});

}  // namespace tensorhaul
