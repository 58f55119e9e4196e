#pragma once

#include <filesystem>
#include <string>

#include "tensorhaul/checkpoint.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// Opens a folder for the stand-ins for torch's Hugging Face readers. Like those, it takes all the
// safetensors files together, unless an index or a clash of names says otherwise. MXFP4 weights
// keep their stored `_blocks` name and orientation.
Checkpoint OpenLikeTorchReader(const std::filesystem::path& path, const OpenOptions& options);

// The config.json that the checkpoint was read with; empty if there is none.
std::string ConfigPathOf(const Checkpoint& checkpoint);

}  // namespace tensorhaul::internal
