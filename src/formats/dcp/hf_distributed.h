#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "catalog/catalog.h"

// The safetensors files of torch's HuggingFaceStorageWriter, each with one rank's pieces.
namespace tensorhaul::formats::dcp {

// "shard-00001-model-00001-of-00001.safetensors"
bool IsPieceFileName(std::string_view name);

// Whether a safetensors file says where in the whole its tensors lie.
bool HoldsPieces(const Catalog& file);

// Where each tensor starts in its whole, as far as a file's metadata says. Not yet checked.
using Origins = std::unordered_map<std::string, Dims>;
Origins ReadOrigins(const std::map<std::string, std::string>& metadata, const std::string& path);

// The files do not give a tensor's shape, so it is the smallest that holds all its pieces.
Catalog JoinPieces(const std::vector<Catalog>& files, const std::string& path);

// Joins all piece files of a folder.
Catalog OpenPieces(const io::Location& folder);

}  // namespace tensorhaul::formats::dcp
