#include "formats/torch_per_rank/reader.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/coverage.h"
#include "formats/torch/reader.h"
#include "formats/torch/subclasses.h"
#include "io/store.h"

namespace tensorhaul::formats::torch_per_rank {
namespace {

bool SameValues(const Value& a, const Value& b) {
  const bool same_real = a.real == b.real || (std::isnan(a.real) && std::isnan(b.real));
  return a.kind == b.kind && a.integer == b.integer && same_real && a.text == b.text &&
         std::ranges::equal(a.items, b.items, SameValues);
}

// Batch norm updates these from each rank's own batches, so they differ in any sound run.
bool IsRunningStatistic(std::string_view name) {
  return name.ends_with("running_mean") || name.ends_with("running_var") ||
         name.ends_with("num_batches_tracked");
}

void AddRank(torch::SavedTensor& merged, torch::SavedTensor& part, const std::string& file) {
  StoredTensor& tensor = merged.stored;
  if (part.stored.dtype != tensor.dtype || part.stored.shape != tensor.shape ||
      part.is_shard != merged.is_shard) {
    if (merged.is_shard && part.is_shard) {
      Fail(ErrorKind::kCorrupt, file, "tensor {} is {} {} here, but {} {} on an earlier rank",
           Quoted(tensor.name), DTypeName(part.stored.dtype), FormatDims(part.stored.shape),
           DTypeName(tensor.dtype), FormatDims(tensor.shape));
    }
    tensor.unreadable = "the ranks saved it in different shapes or dtypes, and with no placement";
  }
  if (tensor.unreadable.empty()) tensor.unreadable = part.stored.unreadable;
  for (Chunk& chunk : part.stored.chunks) tensor.chunks.push_back(std::move(chunk));
}

// Returns whether the ranks' values differ and the first rank's are used.
bool MergeRanks(torch::SavedTensor& merged, const std::string& path) {
  StoredTensor& tensor = merged.stored;
  const bool may_differ = !merged.is_shard && tensor.unreadable.empty() &&
                          IsRunningStatistic(tensor.name) && !tensor.chunks.empty();
  const Chunk first = may_differ ? tensor.chunks[0] : Chunk{};
  MergePieces(tensor, path, may_differ ? Compare::kNow : Compare::kWhenRead);
  if (!may_differ || tensor.unreadable.empty()) return false;
  tensor.unreadable.clear();
  tensor.is_damaged = false;
  tensor.chunks = {first};
  return true;
}

}  // namespace

std::optional<FileName> FileName::Parse(std::string_view name) {
  const auto parts = MatchGlob("*_world_size_*_rank_*.pt", name);
  if (!parts) return std::nullopt;
  const FileName parsed{std::string((*parts)[0]), ParseCount((*parts)[1]).value_or(0),
                        ParseCount((*parts)[2]).value_or(0)};
  const bool valid = parsed.rank < parsed.world_size && parsed.OfRank(parsed.rank) == name;
  return valid ? std::optional(parsed) : std::nullopt;
}

std::string FileName::OfRank(int64_t other) const {
  return fmt::format("{}_world_size_{}_rank_{}.pt", stem, world_size, other);
}

Catalog Merge(std::span<const io::SourcePtr> files, const std::string& path) {
  Catalog catalog;
  catalog.format = "ranks";
  catalog.path = path;
  const auto inflater = std::make_shared<zip::Inflater>();
  Value tree;
  bool trees_differ = false;
  std::vector<torch::SavedTensor> tensors;
  std::unordered_map<std::string, size_t> numbers;
  for (const io::SourcePtr& file : files) {
    torch::Container container(io::Extent::Whole(file), inflater);
    UniqueNames names;
    torch::Saved saved = torch::ReadSaved(container, "", names);
    if (file == files[0]) {
      tree = saved.tree;
      catalog.warnings = saved.warnings;
    }
    trees_differ = trees_differ || !SameValues(tree, saved.tree);
    for (torch::SavedTensor& part : saved.tensors) {
      const auto [known, is_new] = numbers.emplace(part.stored.name, tensors.size());
      if (is_new) {
        tensors.push_back(std::move(part));
      } else {
        AddRank(tensors[known->second], part, file->name());
      }
    }
  }
  std::vector<std::string> names;
  std::vector<std::string> differing;
  for (torch::SavedTensor& tensor : tensors) {
    names.push_back(tensor.stored.name);
    if (MergeRanks(tensor, path)) differing.push_back(names.back());
    catalog.tensors.push_back(std::make_shared<StoredTensor>(std::move(tensor.stored)));
  }
  if (!differing.empty()) {
    catalog.warnings.push_back(
        fmt::format("the ranks saved different values of {}; the lowest rank's are used",
                    QuotedList(differing)));
  }
  if (trees_differ) {
    // Pipeline stages save different tensors.
    KeepTensors(tree, names);
    catalog.warnings.emplace_back(
        "the ranks saved different keys or values; all tensors are there, but of the other values "
        "only rank 0's");
  }
  torch::NoteQuantization(tree, catalog);
  catalog.tree = std::make_shared<Value>(std::move(tree));
  return catalog;
}

Catalog OpenSet(const io::Location& folder, const FileName& member) {
  std::vector<io::SourcePtr> files;
  for (int64_t rank = 0; rank < member.world_size; ++rank) {
    const io::Location file = folder / member.OfRank(rank);
    if (!file.Exists()) {
      Fail(ErrorKind::kNotFound, file.key(), "the file of rank {} of {} is missing", rank,
           member.world_size);
    }
    files.push_back(file.Open());
  }
  return Merge(files, folder.key());
}

Catalog OpenFolder(const io::Location& folder) {
  std::map<std::string, FileName> sets;  // By the name of rank 0's file.
  for (const std::string& name : folder.List()) {
    if (const auto parsed = FileName::Parse(name)) sets[parsed->OfRank(0)] = *parsed;
  }
  std::vector<std::string> chosen;
  std::vector<std::string> others;
  for (const auto& [name, set] : sets) {
    (sets.size() == 1 || set.stem == "model" ? chosen : others).push_back(name);
  }
  if (chosen.empty() && (folder / "huggingface").IsFolder()) {
    Fail(ErrorKind::kNotFound, folder.key(),
         "holds no per-rank files of the model; if verl saved it whole, it is in 'huggingface'");
  }
  if (chosen.size() != 1) {
    Fail(ErrorKind::kAmbiguous, folder.key(),
         "holds several sets of per-rank files; open one of {}",
         QuotedList(chosen.empty() ? others : chosen));
  }
  Catalog catalog = OpenSet(folder, sets[chosen[0]]);
  if (!others.empty()) {
    catalog.warnings.push_back(fmt::format(
        "only the model's files are read; for the other sets, open {}", QuotedList(others)));
  }
  return catalog;
}

}  // namespace tensorhaul::formats::torch_per_rank
