#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/save.h"

namespace tensorhaul::testing {

// Each tensor's bytes, by its name.
using Values = std::map<std::string, std::string>;

inline std::string BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.size_bytes())};
}

inline Values ReadAll(const std::filesystem::path& path) {
  // Tests act at the nth system call, which needs the calls to come in turn.
  const Checkpoint checkpoint = Checkpoint::Open(path, {.job = {.threads = 1}});
  Values values;
  for (const TensorInfo& info : checkpoint.tensors()) {
    values[info.name] = BytesOf(checkpoint.Load(info.name));
  }
  return values;
}

// Saves them as bytes. In a folder each gets a file to itself.
inline void SaveAll(const Values& values, const std::filesystem::path& path,
                    std::optional<Format> format = {}) {
  std::vector<NamedTensor> tensors;
  for (const auto& [name, bytes] : values) {
    tensors.push_back({name, {bytes.data(), DType::kU8, {std::ssize(bytes)}}});
  }
  Save(tensors, path, {.format = format, .max_shard_size = 1});
}

}  // namespace tensorhaul::testing
