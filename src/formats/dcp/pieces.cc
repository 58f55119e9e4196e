#include "formats/dcp/pieces.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "formats/coverage.h"
#include "formats/safetensors/header.h"
#include "io/folder.h"

namespace tensorhaul::formats::dcp {
namespace {

const char* const kPlacesKey = "DCP_SHARDING_INFO";

// Where the piece starts. A file lists none for a tensor that is whole.
Dims OriginOf(const StoredTensor& piece, const Json* place, const std::string& path) {
  if (place == nullptr) return Dims(piece.shape.size(), 0);
  Dims origin;
  for (const Json::Member& item : (*place)["saved_offsets"].members()) {
    origin.push_back(item.value.AsInt().value_or(-1));
  }
  const auto valid = [](int64_t at) { return at >= 0 && at < int64_t{1} << 60; };
  if (origin.size() != piece.shape.size() || !std::ranges::all_of(origin, valid)) {
    Fail(ErrorKind::kCorrupt, path, "tensor {} has no valid saved_offsets", Quoted(piece.name));
  }
  return origin;
}

void AddPiece(StoredTensor& whole, const StoredTensor& piece, const Dims& origin,
              const std::string& path) {
  if (piece.dtype != whole.dtype || piece.shape.size() != whole.shape.size()) {
    Fail(ErrorKind::kCorrupt, path, "tensor {} has another dtype or rank here than in other files",
         Quoted(piece.name));
  }
  for (size_t d = 0; d < origin.size(); ++d) {
    whole.shape[d] = std::max(whole.shape[d], origin[d] + piece.shape[d]);
  }
  if (!CheckedByteCount(whole.shape, ElementSize(whole.dtype))) {
    Fail(ErrorKind::kCorrupt, path, "tensor {} is impossibly large", Quoted(piece.name));
  }
  for (const Chunk& chunk : piece.chunks) whole.chunks.emplace_back(chunk).box.origin = origin;
}

}  // namespace

bool IsPieceFileName(std::string_view name) {
  return MatchGlob("shard-*-model-*-of-*.safetensors", name).has_value();
}

bool HoldsPieces(const Catalog& file) { return file.metadata.contains(kPlacesKey); }

Catalog JoinPieces(const std::vector<Catalog>& files, const std::string& path) {
  Catalog catalog;
  catalog.format = "safetensors";
  catalog.path = path;
  std::vector<StoredTensor> tensors;
  std::unordered_map<std::string_view, size_t> numbers;
  for (const Catalog& file : files) {
    const Json listed =
        HoldsPieces(file) ? Json::Parse(file.metadata.at(kPlacesKey), path) : Json();
    std::unordered_map<std::string_view, const Json*> places;
    for (const Json::Member& member : listed.members()) places[member.key] = &member.value;
    for (const StoredPtr& piece : file.tensors) {
      const auto [known, is_new] = numbers.emplace(piece->name, tensors.size());
      if (is_new) tensors.emplace_back(*piece).chunks.clear();
      const std::string& name = piece->file(path);
      AddPiece(tensors[known->second], *piece, OriginOf(*piece, places[piece->name], name), name);
    }
    catalog.metadata.insert(file.metadata.begin(), file.metadata.end());
  }
  for (StoredTensor& tensor : tensors) {
    MergePieces(tensor, path);
    catalog.tensors.push_back(std::make_shared<StoredTensor>(std::move(tensor)));
  }
  // These would be false of any file made from this one.
  catalog.metadata.erase(kPlacesKey);
  catalog.metadata.erase("DCP_VERSION");
  return catalog;
}

Catalog OpenPieces(const std::filesystem::path& folder) {
  std::vector<Catalog> files;
  for (const std::string& name : io::ListFolder(folder)) {
    if (IsPieceFileName(name)) files.push_back(safetensors::Read(io::OpenFile(folder / name)));
  }
  return JoinPieces(files, folder.string());
}

}  // namespace tensorhaul::formats::dcp
