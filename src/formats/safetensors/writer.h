#pragma once

#include <map>
#include <span>
#include <string>

#include "catalog/file_layout.h"

namespace tensorhaul::formats::safetensors {

// One file that holds specs[first] up to specs[end - 1], laid out as the reference writer does.
// Errors name `path`. Empty metadata is left out, unless `keeps_empty_metadata`.
FileLayout LayOut(std::span<const TensorSpec> specs, size_t first, size_t end,
                  const std::map<std::string, std::string>& metadata, const std::string& path,
                  bool keeps_empty_metadata = false);

// The dtype and the shape that a header gives for a tensor. The format must be able to hold it.
std::pair<std::string_view, Dims> EntryOf(DType dtype, Dims shape);

}  // namespace tensorhaul::formats::safetensors
