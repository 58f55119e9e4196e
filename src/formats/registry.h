#pragma once

#include "catalog/catalog.h"
#include "formats/header_loop.h"
#include "tensorhaul/source_options.h"

namespace tensorhaul::formats {

// Reads the headers of a file or folder of any format, which is recognised by its content, and
// hands the catalog to `use`. If the folder is replaced meanwhile, it does both again; so any
// further file that `use` reads there belongs to the same version.
void ReadCheckpoint(const io::Location& path, const SourceOptions& options, const HeaderLoop& loop,
                    const std::function<void(Catalog)>& use);

// The catalog of one file, with no look at its neighbours.
Catalog ReadFile(const io::SourcePtr& source);

// Whether a file starts as a checkpoint of some format does.
bool IsCheckpointFile(const io::Location& path);

// Whether a file of this name makes its folder a checkpoint that ranks wrote.
bool IsRanksFileName(std::string_view name);

// Makes the config.json and the side files in `folder` those of `catalog`.
void AdoptModelFolder(const io::Location& folder, Catalog& catalog);

}  // namespace tensorhaul::formats
