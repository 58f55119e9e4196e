#pragma once

#include <functional>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "tensorhaul/source_options.h"

// Hugging Face model folders: a config, and weight files of any format that an index may list.
namespace tensorhaul::formats::hf_folder {

// Gives the catalog of each file.
using FilesReader = std::function<std::vector<Catalog>(const std::vector<io::Location>&)>;

// Gives the catalog the folder's config.json, which must be there.
void ReadConfig(const io::Location& folder, Catalog& catalog);

// `entries` are the folder's names.
Catalog ReadFolder(const io::Location& folder, const std::vector<std::string>& entries,
                   const SourceOptions& options, const FilesReader& read_files);

// Whether a config's quantization could be about this tensor.
bool MayBeQuantized(std::string_view name, DType dtype, const Dims& shape);

// Gives a lone file's catalog the config beside it, if the file evidently belongs to that.
void AdoptFolder(const io::Location& file, Catalog& catalog);

// The current snapshot if `folder` is a model's folder in the hub cache, else `folder`.
io::Location ResolveHubCache(const io::Location& folder);

// The model's folder that a user means by a folder, a hub cache's folder or a config.json.
io::Location ModelFolderAt(const io::Location& path);

}  // namespace tensorhaul::formats::hf_folder
