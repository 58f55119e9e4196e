#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensorhaul/views.h"

// One safetensors file of any name, as the safetensors package sees it: no config is looked for,
// nothing is dequantized, and no metadata is added. Only for the Python extension: neither
// installed nor stable.
namespace tensorhaul::internal {

// A header may lack its metadata, which is not the same as having none.
using SafetensorsMetadata = std::optional<std::map<std::string, std::string>>;

struct SafetensorsFile {
  Checkpoint checkpoint;  // Its tensors are in the order of their bytes.
  SafetensorsMetadata metadata;
};

SafetensorsFile OpenSafetensorsFile(const std::filesystem::path& path, const JobOptions& job);
// `bytes` must outlive the result.
SafetensorsFile OpenSafetensorsBytes(std::span<const std::byte> bytes);

// A tensor's dtype and shape as the header spells them.
std::pair<std::string_view, Dims> SafetensorsEntry(const TensorInfo& info);

using NamedViews = std::span<const std::pair<std::string, View>>;

// Replaces a file atomically.
void SaveSafetensorsFile(NamedViews tensors, const SafetensorsMetadata& metadata,
                         const std::filesystem::path& path, const JobOptions& job);

struct SharedBytes {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};
SharedBytes SaveSafetensorsBytes(NamedViews tensors, const SafetensorsMetadata& metadata,
                                 const JobOptions& job);

}  // namespace tensorhaul::internal
