#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "catalog/catalog.h"

namespace tensorhaul::formats::dcp {

// ".metadata", or one rank's "__3.metadata".
bool IsMetadataName(std::string_view name);
// That, or the name of a data file.
bool IsFileName(std::string_view name);

// Reads the metadata and the items that are no tensors. A chunk's item is first read when that
// chunk is wanted.
Catalog OpenFolder(const io::Location& folder);

// The same from metadata files that are open already. `open` opens a data file by its name.
Catalog Open(std::span<const io::SourcePtr> metadata, const std::string& path,
             const std::function<io::SourcePtr(const std::string&)>& open);

}  // namespace tensorhaul::formats::dcp
