#include "formats/model_parallel/reader.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/coverage.h"
#include "formats/run_settings.h"
#include "formats/torch/reader.h"

namespace tensorhaul::formats::model_parallel {
namespace {

constexpr std::string_view kEmbedding = "tok_embeddings.weight";
constexpr std::string_view kQueries = ".attention.wq.weight";

constexpr auto kCutDimensions = std::to_array<std::pair<std::string_view, size_t>>({
    {"layers.*.attention.wq.weight", 0},
    {"layers.*.attention.wk.weight", 0},
    {"layers.*.attention.wv.weight", 0},
    {"layers.*.attention.wo.weight", 1},
    {"layers.*.feed_forward.w1.weight", 0},
    {"layers.*.feed_forward.w3.weight", 0},
    {"layers.*.feed_forward.w2.weight", 1},
    {"output.weight", 0},
});

// Nothing for a tensor of which each file has a copy.
std::optional<size_t> CutDimension(const StoredTensor& piece, int64_t width) {
  if (piece.shape.size() != 2) return std::nullopt;
  // Llama 3 cuts the vocabulary, and the earlier models the width.
  if (piece.name == kEmbedding) return piece.shape[1] == width ? 0 : 1;
  for (const auto& [pattern, dim] : kCutDimensions) {
    if (MatchGlob(pattern, piece.name)) return dim;
  }
  return std::nullopt;
}

const StoredTensor* FindEnding(const Catalog& catalog, std::string_view ending) {
  const auto found = std::ranges::find_if(
      catalog.tensors, [&](const StoredPtr& tensor) { return tensor->name.ends_with(ending); });
  return found != catalog.tensors.end() && (*found)->shape.size() == 2 ? found->get() : nullptr;
}

StoredTensor Join(const std::vector<StoredPtr>& pieces, int64_t width, const std::string& path) {
  StoredTensor whole{pieces[0]->name, pieces[0]->dtype, pieces[0]->shape};
  const std::optional<size_t> dim = CutDimension(whole, width);
  if (dim) whole.shape[*dim] = 0;
  for (const StoredPtr& piece : pieces) {
    if (piece->dtype != whole.dtype || piece->shape != pieces[0]->shape) {
      Fail(ErrorKind::kCorrupt, piece->file(path),
           "tensor {} is {} {} here, but {} {} in the first file", Quoted(whole.name),
           DTypeName(piece->dtype), FormatDims(piece->shape), DTypeName(whole.dtype),
           FormatDims(pieces[0]->shape));
    }
    if (whole.unreadable.empty()) whole.unreadable = piece->unreadable;
    for (Chunk chunk : piece->chunks) {
      if (dim) chunk.box.origin[*dim] += whole.shape[*dim];
      whole.chunks.push_back(std::move(chunk));
    }
    if (dim) whole.shape[*dim] += piece->shape[*dim];
  }
  if (!CheckedByteCount(whole.shape, ElementSize(whole.dtype))) {
    Fail(ErrorKind::kCorrupt, path, "tensor {} is impossibly large", Quoted(whole.name));
  }
  MergePieces(whole, path);
  return whole;
}

// Only the number of heads shows that the last files are missing.
void CheckAllHeads(const Catalog& catalog, const StoredTensor& queries, int64_t files) {
  const int64_t heads = catalog.settings["n_heads"].AsInt().value_or(0);
  const int64_t head_size = catalog.settings["head_dim"].AsInt().value_or(0);
  const int64_t stated = CheckedByteCount({heads, head_size}, 1).value_or(0);
  const int64_t rows = stated > 0 ? stated : queries.shape[1];
  const int64_t joined = queries.shape[0] * files;
  if (joined == rows) return;
  Fail(ErrorKind::kNotFound, catalog.path,
       "with {} named consolidated.NN.pth, {} has {}, but the model has {}; is "
       "consolidated.{:02}.pth missing, or params.json?",
       Counted(files, "file"), Quoted(queries.name), Counted(joined, "row"), WithCommas(rows),
       files);
}

}  // namespace

std::optional<Catalog> OpenFolder(const io::Location& folder,
                                  const std::vector<std::string>& entries, const HeaderLoop& loop) {
  std::map<int64_t, std::string> names;
  for (const std::string& entry : entries) {
    const auto taken = MatchGlob("consolidated.*.pth", entry);
    if (const auto number = taken ? ParseCount(taken->front()) : std::nullopt)
      names[*number] = entry;
  }
  std::vector<io::Location> paths;
  paths.reserve(names.size());
  for (const auto& [number, name] : names) paths.push_back(folder / name);
  if (paths.empty()) return std::nullopt;
  std::vector<Catalog> files(paths.size());
  loop(std::ssize(paths), [&](int64_t i) { files[i] = torch::OpenFile(paths[i].Open()); });
  const StoredTensor* const queries = FindEnding(files[0], kQueries);
  if (queries == nullptr || !queries->name.starts_with("layers.")) return std::nullopt;
  for (int64_t number = 0; number < std::ssize(names); ++number) {
    if (names.contains(number)) continue;
    Fail(ErrorKind::kNotFound, folder.key(), "consolidated.{:02}.pth is missing", number);
  }
  Catalog catalog;
  catalog.format = "ranks";
  catalog.path = folder.key();
  catalog.folder = folder;
  NoteParams(folder, catalog);
  CheckAllHeads(catalog, *queries, std::ssize(files));
  if (files.size() == 1) return std::nullopt;

  std::map<std::string_view, std::vector<StoredPtr>> pieces;
  for (const Catalog& file : files) {
    for (const StoredPtr& piece : file.tensors) pieces[piece->name].push_back(piece);
  }
  for (const auto& [name, own] : pieces) {
    if (own.size() == files.size()) continue;
    Fail(ErrorKind::kCorrupt, folder.key(), "only {} of its {} files have tensor {}", own.size(),
         files.size(), Quoted(name));
  }
  for (const StoredPtr& first : files[0].tensors) {
    catalog.tensors.push_back(std::make_shared<const StoredTensor>(
        Join(pieces[first->name], queries->shape[1], catalog.path)));
  }
  return catalog;
}

}  // namespace tensorhaul::formats::model_parallel
