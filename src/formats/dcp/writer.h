#pragma once

#include "formats/torch/writer.h"

namespace tensorhaul::formats::dcp {

// A DCP folder of `tree`, flattened as torch's default planner does it. Each tensor is one chunk.
// A new data file starts where one would grow past `max_file_size`.
Layout LayOutFolder(const Value& tree, std::span<const TensorSpec> specs,
                    const torch::SpecIndex& index,
                    const std::map<std::string, std::string>& metadata, int64_t max_file_size,
                    std::vector<std::string>& warnings);

}  // namespace tensorhaul::formats::dcp
