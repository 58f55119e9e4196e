#pragma once

#include <map>
#include <span>
#include <string>

#include "catalog/file_layout.h"

namespace tensorhaul::formats::safetensors {

// One file that holds specs[first] up to specs[end - 1], laid out as the reference writer does.
// Errors name `path`.
FileLayout LayOut(std::span<const TensorSpec> specs, size_t first, size_t end,
                  const std::map<std::string, std::string>& metadata, const std::string& path);

}  // namespace tensorhaul::formats::safetensors
