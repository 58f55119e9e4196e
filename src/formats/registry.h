#pragma once

#include <filesystem>

#include "catalog/catalog.h"
#include "tensorhaul/source_options.h"

namespace tensorhaul::formats {

// Reads the headers of a file or folder of any format, which is recognised by its content.
Catalog ReadCheckpoint(const std::filesystem::path& path, const SourceOptions& options);

// The same for one file, with no look at its neighbours.
Catalog ReadFile(const io::SourcePtr& source);

// Whether a file starts as a checkpoint of some format does.
bool IsCheckpointFile(const std::filesystem::path& path);

// Whether a file of this name makes its folder a checkpoint that ranks wrote.
bool IsRanksFileName(std::string_view name);

// Makes the config.json and the side files in `folder` those of `catalog`.
void AdoptModelFolder(const std::filesystem::path& folder, Catalog& catalog);

}  // namespace tensorhaul::formats
