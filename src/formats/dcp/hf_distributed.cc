#include "formats/dcp/hf_distributed.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/coverage.h"
#include "formats/safetensors/header.h"
#include "io/store.h"

namespace tensorhaul::formats::dcp {
namespace {

const char* const kPlacesKey = "DCP_SHARDING_INFO";
constexpr std::string_view kFileNames = "shard-*-model-*-of-*.safetensors";

// Where the piece starts. A file lists none for a tensor that is whole.
Dims OriginOf(const StoredTensor& piece, const Origins& origins, const std::string& path) {
  const auto listed = origins.find(piece.name);
  if (listed == origins.end()) return Dims(piece.shape.size(), 0);
  const Dims& origin = listed->second;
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

bool IsPieceFileName(std::string_view name) { return MatchGlob(kFileNames, name).has_value(); }

bool HoldsPieces(const Catalog& file) { return file.metadata.contains(kPlacesKey); }

Origins ReadOrigins(const std::map<std::string, std::string>& metadata, const std::string& path) {
  Origins origins;
  const auto text = metadata.find(kPlacesKey);
  if (text == metadata.end()) return origins;
  const Json listed = Json::Parse(text->second, path);
  for (const Json::Member& tensor : listed.members()) {
    Dims& origin = origins[tensor.key] = {};
    for (const Json::Member& at : tensor.value["saved_offsets"].members()) {
      origin.push_back(at.value.AsInt().value_or(-1));
    }
  }
  return origins;
}

Catalog JoinPieces(const std::vector<Catalog>& files, const std::string& path) {
  Catalog catalog;
  catalog.format = "safetensors";
  catalog.path = path;
  std::vector<StoredTensor> tensors;
  std::unordered_map<std::string_view, size_t> numbers;
  for (const Catalog& file : files) {
    const Origins origins = ReadOrigins(file.metadata, path);
    for (const StoredPtr& piece : file.tensors) {
      const auto [known, is_new] = numbers.emplace(piece->name, tensors.size());
      if (is_new) tensors.emplace_back(*piece).chunks.clear();
      const std::string& name = piece->file(path);
      AddPiece(tensors[known->second], *piece, OriginOf(*piece, origins, name), name);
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

Catalog OpenPieces(const io::Location& folder) {
  std::vector<Catalog> files;
  std::set<std::string> numbers;
  int64_t expected = 0;
  for (const std::string& name : folder.List()) {
    const auto parts = MatchGlob(kFileNames, name);
    if (!parts) continue;
    files.push_back(safetensors::Read((folder / name).Open()));
    numbers.emplace((*parts)[1]);
    expected = ParseCount(parts->back()).value_or(expected);
  }
  Catalog catalog = JoinPieces(files, folder.key());
  // No error, since the writer skips a number whose tensors are not in the state dict.
  if (std::ssize(numbers) < expected) {
    catalog.warnings.push_back(fmt::format(
        "{}: tensors may be missing: of {} numbered files, only {} {} here",
        Printable(folder.key()), expected, numbers.size(), numbers.size() == 1 ? "is" : "are"));
  }
  return catalog;
}

}  // namespace tensorhaul::formats::dcp
