#include "formats/safetensors_per_rank/shard_metadata.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/coverage.h"
#include "formats/safetensors/header.h"
#include "io/store.h"

namespace tensorhaul::formats::safetensors_per_rank {
namespace {

constexpr int64_t kVersion = 1;
// Of one tensor in one file. A strided placement gives as many as its split factor.
constexpr int64_t kMaxBoxes = 1 << 20;

// The number of ranks that a file's name gives, or 0.
int64_t RanksIn(std::string_view name) {
  const auto numbers = MatchGlob("rank-*-of-*.safetensors", name);
  const auto is_number = [](std::string_view text) { return text.size() == 5 && ParseCount(text); };
  if (!numbers || !std::ranges::all_of(*numbers, is_number)) return 0;
  return ParseCount(numbers->back()).value_or(0);
}

Dims ToDims(const Json& list) {
  Dims dims;
  for (const Json::Member& item : list.members()) dims.push_back(item.value.AsInt().value_or(-1));
  return dims;
}

// The whole tensor's shape, and what `piece` holds of it.
std::pair<Dims, Selection> ReadPlace(const StoredTensor& piece, const Json* place,
                                     const std::string& path) {
  if (place == nullptr) return {piece.shape, SelectAll(piece.shape)};
  const Dims shape = ToDims((*place)["shape"]);
  const auto& lists = (*place)["intervals"].members();
  bool valid = CheckedByteCount(shape, ElementSize(piece.dtype)) && lists.size() == shape.size();
  Selection selection(lists.size());
  for (size_t d = 0; valid && d < lists.size(); ++d) {
    int64_t reached = 0;
    for (const Json::Member& item : lists[d].value.members()) {
      const Dims ends = ToDims(item.value);
      valid = ends.size() == 2 && reached <= ends[0] && ends[0] <= ends[1] && ends[1] <= shape[d];
      if (!valid) break;
      reached = ends[1];
      if (ends[0] < ends[1]) selection[d].push_back({ends[0], ends[1]});
    }
  }
  if (!valid || SelectedShape(selection) != piece.shape) {
    Fail(ErrorKind::kCorrupt, path, "the place recorded for tensor {} does not fit its shape {}",
         Quoted(piece.name), FormatDims(piece.shape));
  }
  if (CheckedByteCount(IntervalCounts(selection), 1).value_or(kMaxBoxes + 1) > kMaxBoxes) {
    Fail(ErrorKind::kUnsupported, path, "holds tensor {} in more than the limit of {} pieces",
         Quoted(piece.name), kMaxBoxes);
  }
  return {shape, std::move(selection)};
}

class Joiner {
 public:
  void Add(const Catalog& file, const std::string& path, int64_t rank, int64_t ranks) {
    const auto text = file.metadata.find(std::string(kMetadataKey));
    const Json record = text == file.metadata.end() ? Json() : Json::Parse(text->second, path);
    if (record["version"].AsInt() != kVersion) {
      Fail(record.is_null() ? ErrorKind::kCorrupt : ErrorKind::kUnsupported, path,
           "does not record its place in the whole in a form that this version knows");
    }
    const Dims mesh = ToDims(record["mesh"]);
    if (rank == 0) mesh_ = mesh;
    if (record["rank"].AsInt() != rank || CheckedByteCount(mesh, 1) != ranks || mesh != mesh_ ||
        (rank > 0 && file.tensors.size() != tensors_.size())) {
      Fail(ErrorKind::kCorrupt, path, "is not rank {} of the run that wrote the other files", rank);
    }
    std::unordered_map<std::string_view, const Json*> places;
    for (const Json::Member& item : record["tensors"].members()) places[item.key] = &item.value;
    for (const StoredPtr& piece : file.tensors) {
      const auto [shape, selection] = ReadPlace(*piece, places[piece->name], path);
      if (rank == 0) {
        numbers_[piece->name] = tensors_.size();
        tensors_.emplace_back(*piece).chunks.clear();
        tensors_.back().shape = shape;
      }
      const auto number = numbers_.find(piece->name);
      if (number == numbers_.end() || tensors_[number->second].shape != shape ||
          tensors_[number->second].dtype != piece->dtype) {
        Fail(ErrorKind::kCorrupt, path,
             "tensor {} is not the same here as in the first rank's file", Quoted(piece->name));
      }
      if (!piece->chunks.empty()) AddPieces(tensors_[number->second], piece->chunks[0], selection);
    }
  }

  std::vector<StoredPtr> Finish(const std::string& path) {
    std::vector<StoredPtr> joined;
    for (StoredTensor& tensor : tensors_) {
      MergePieces(tensor, path);
      joined.push_back(std::make_shared<const StoredTensor>(std::move(tensor)));
    }
    return joined;
  }

 private:
  Dims mesh_;
  std::vector<StoredTensor> tensors_;
  std::unordered_map<std::string, size_t> numbers_;
};

}  // namespace

std::string FileName(int64_t rank, int64_t ranks) {
  return fmt::format("rank-{:05}-of-{:05}.safetensors", rank, ranks);
}

bool IsFileName(std::string_view name) { return RanksIn(name) > 0; }

ShardMetadata::ShardMetadata(const std::vector<std::string>& mesh_names, const Dims& mesh,
                             int64_t rank) {
  Json names = Json::Array();
  for (const std::string& name : mesh_names) names.Append(Json::String(name));
  json_.Set("version", Json::Int(kVersion))
      .Set("mesh", Json::Ints(mesh))
      .Set("mesh_names", std::move(names))
      .Set("rank", Json::Int(rank))
      .Set("tensors", Json::Object());
}

void ShardMetadata::Add(std::string_view name, const Dims& shape, const Selection& selection) {
  Json lists = Json::Array();
  for (const auto& intervals : selection) {
    Json list = Json::Array();
    for (const Interval& i : intervals) list.Append(Json::Ints({i.start, i.stop}));
    lists.Append(std::move(list));
  }
  Json entry = Json::Object();
  entry.Set("shape", Json::Ints(shape)).Set("intervals", std::move(lists));
  json_.Find("tensors")->Append(std::move(entry), name);
}

Catalog OpenFolder(const io::Location& folder) {
  int64_t ranks = 0;
  for (const std::string& name : folder.List()) {
    if (!IsFileName(name)) continue;
    if (ranks != 0 && RanksIn(name) != ranks) {
      Fail(ErrorKind::kAmbiguous, folder.key(), "holds the files of {}, and also of {}",
           Counted(ranks, "rank"), RanksIn(name));
    }
    ranks = RanksIn(name);
  }
  std::vector<io::SourcePtr> files;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const io::Location path = folder / FileName(rank, ranks);
    if (!path.IsFile()) {
      throw Error(ErrorKind::kNotFound, path.key(),
                  fmt::format("the file of rank {} of {} is missing", rank, ranks), ENOENT);
    }
    files.push_back(path.Open());
  }
  return Join(files, folder.key());
}

Catalog Join(std::span<const io::SourcePtr> files, const std::string& path) {
  Catalog catalog;
  catalog.format = "safetensors";
  Joiner joiner;
  for (int64_t rank = 0; rank < std::ssize(files); ++rank) {
    Catalog file = safetensors::Read(files[rank]);
    joiner.Add(file, files[rank]->name(), rank, std::ssize(files));
    catalog.metadata.merge(file.metadata);
  }
  catalog.tensors = joiner.Finish(path);
  catalog.metadata.erase(std::string(kMetadataKey));
  return catalog;
}

void NoteLoneFile(Catalog& catalog, const std::string& path) {
  if (catalog.metadata.erase(std::string(kMetadataKey)) == 0) return;
  catalog.warnings.push_back(Printable(path) +
                             ": holds one rank's parts; open its folder for whole tensors");
}

}  // namespace tensorhaul::formats::safetensors_per_rank
