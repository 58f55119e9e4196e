#include "formats/hf_folder/reader.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "base/text.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/select_weights.h"
#include "formats/run_settings.h"
#include "io/store.h"

namespace tensorhaul::formats::hf_folder {
namespace {

// Takes over all of a shard's catalog but its tensors.
void Absorb(Catalog& shard, Catalog& whole) {
  whole.format = shard.format;
  whole.metadata.merge(shard.metadata);
  for (std::string& warning : shard.warnings) whole.warnings.push_back(std::move(warning));
}

std::string StaleIndexAdvice(const Choice& choice) {
  if (choice.others.empty()) return "";
  return "; if the index is stale, pick other weights with --weights (weights= in Python): " +
         QuotedList(choice.others);
}

// An index lists a pickled tensor subclass, and not the tensors inside it.
const size_t* FindWrapper(std::string_view name, const FlatMap<std::string_view, size_t>& listed) {
  for (size_t at = 0; (at = name.find(kInsideWrapper, at)) != std::string_view::npos; ++at) {
    if (const size_t* const found = listed.Find(name.substr(0, at))) return found;
  }
  return nullptr;
}

Catalog ReadIndexed(const io::Location& folder, const std::vector<std::string>& entries,
                    const Choice& choice, const FilesReader& read_files) {
  const std::string index_path = (folder / choice.index).key();
  const Index index = ReadIndex(folder / choice.index);
  if (index.entries.empty())
    Fail(ErrorKind::kCorrupt, index_path, "lists no tensor{}", StaleIndexAdvice(choice));
  FlatMap<std::string_view, size_t> position(index.entries.size());
  for (size_t i = 0; i < index.entries.size(); ++i) {
    const auto [first, is_new] = position.Insert(index.entries[i].tensor, i);
    if (!is_new && index.entries[*first].file != index.entries[i].file) {
      Fail(ErrorKind::kCorrupt, index_path, "lists tensor {} in two files",
           Quoted(index.entries[i].tensor));
    }
  }

  std::vector<std::string> keys;
  keys.reserve(index.files.size());
  for (const std::string& file : index.files) keys.push_back((folder / file).key());
  folder.store().Expect(keys);
  std::vector<io::Location> paths;
  for (size_t f = 0; f < index.files.size(); ++f) {
    const io::Location& path = paths.emplace_back(folder / index.files[f]);
    if (!path.IsFile()) {
      throw Error(
          ErrorKind::kNotFound, path.key(),
          fmt::format("this shard is missing, but {} lists tensor {} in it{}", Quoted(choice.index),
                      Quoted(std::ranges::find(index.entries, f, &Index::Entry::file)->tensor),
                      StaleIndexAdvice(choice)),
          ENOENT);
    }
  }
  std::vector<Catalog> shards = read_files(paths);

  Catalog catalog;
  catalog.index_metadata = index.metadata;
  catalog.tensors.resize(index.entries.size());
  std::vector<std::string> unlisted;
  for (size_t f = 0; f < shards.size(); ++f) {
    Catalog& shard = shards[f];
    for (StoredPtr& tensor : shard.tensors) {
      const size_t* const listed = position.Find(tensor->name);
      if (const size_t* wrapper = listed ? nullptr : FindWrapper(tensor->name, position)) {
        if (index.entries[*wrapper].file != f) continue;
        StoredPtr& first = catalog.tensors[*wrapper];
        (first ? catalog.tensors.emplace_back() : first) = std::move(tensor);
      } else if (listed == nullptr) {
        unlisted.push_back(tensor->name);
      } else if (index.entries[*listed].file == f) {
        catalog.tensors[*listed] = std::move(tensor);
      }
    }
    Absorb(shard, catalog);
  }
  for (size_t i = 0; i < index.entries.size(); ++i) {
    const Index::Entry& entry = index.entries[i];
    if (catalog.tensors[i] || *position.Find(entry.tensor) != i) continue;
    Fail(ErrorKind::kCorrupt, index_path, "lists tensor {} in {}, which does not hold it{}",
         Quoted(entry.tensor), Quoted(index.files[entry.file]), StaleIndexAdvice(choice));
  }
  std::erase(catalog.tensors, nullptr);
  // A shard that the index never names is not opened, so it is reported as a whole.
  const std::string series = ParseWeightsName(index.files[0]).value_or(WeightsName()).series;
  for (const std::string& entry : entries) {
    if (!series.empty() && MatchGlob(series, entry) &&
        std::ranges::count(index.files, entry) == 0) {
      unlisted.push_back(entry);
    }
  }
  if (!unlisted.empty()) {
    catalog.warnings.push_back(fmt::format("{}: not in the index, so not loaded: {}",
                                           Printable(index_path), QuotedList(unlisted)));
  }
  return catalog;
}

Catalog ReadFiles(const io::Location& folder, const std::vector<std::string>& files,
                  const FilesReader& read_files) {
  std::vector<io::Location> paths;
  paths.reserve(files.size());
  for (const std::string& file : files) paths.push_back(folder / file);
  std::vector<Catalog> shards = read_files(paths);
  if (shards.size() == 1) return std::move(shards[0]);
  Catalog catalog;
  FlatMap<std::string_view, std::string_view> holder;
  for (size_t f = 0; f < shards.size(); ++f) {
    Catalog& shard = shards[f];
    const std::string& file = files[f];
    for (StoredPtr& tensor : shard.tensors) {
      if (const auto [other, is_new] = holder.Insert(tensor->name, file); !is_new) {
        Fail(
            ErrorKind::kAmbiguous, folder.key(),
            "tensor {} is in both {} and {}, and no index says which is meant; pick with --weights "
            "(weights= in Python)",
            Quoted(tensor->name), Quoted(*other), Quoted(file));
      }
      catalog.tensors.push_back(std::move(tensor));
    }
    Absorb(shard, catalog);
  }
  return catalog;
}

void AdoptStem(std::string_view file_name, Catalog& catalog) {
  const auto name = ParseWeightsName(file_name);
  if (name) catalog.stem = name->safetensors_stem();
}

// Without an index, nothing says whether such files are a part of the model.
void ReportLooseFiles(const Choice& choice, Catalog& catalog) {
  std::vector<std::string> loose = choice.others;
  std::erase_if(loose, [](const std::string& other) {
    const auto name = ParseWeightsName(other);
    return !name || name->is_standard() || name->extension != "safetensors";
  });
  if (!choice.index.empty() || loose.empty()) return;
  catalog.warnings.push_back(fmt::format(
      "{}: not loaded: {}; --weights '*.safetensors' (weights= in Python) merges all the files",
      Printable(catalog.folder.key()), QuotedList(loose)));
}

bool MayNeedConfig(const StoredPtr& tensor) {
  return MayBeQuantized(tensor->name, tensor->dtype, tensor->shape);
}

}  // namespace

bool MayBeQuantized(std::string_view name, DType dtype, const Dims& shape) {
  return (shape.size() > 1 && CanHoldCodes(dtype)) || name.ends_with("_scale_inv");
}

void ReadConfig(const io::Location& folder, Catalog& catalog) {
  const io::Location path = folder / "config.json";
  catalog.config = ReadJsonFile(path);
  catalog.config_path = path.key();
}

Catalog ReadFolder(const io::Location& folder, const std::vector<std::string>& entries,
                   const SourceOptions& options, const FilesReader& read_files) {
  Catalog configured;
  if ((folder / "config.json").Exists()) ReadConfig(folder, configured);
  const std::string preferred(configured.config["transformers_weights"].AsString().value_or(""));
  const Choice choice = Choose(folder, entries, options, preferred);
  Catalog catalog = choice.index.empty() ? ReadFiles(folder, choice.files, read_files)
                                         : ReadIndexed(folder, entries, choice, read_files);
  catalog.config = std::move(configured.config);
  catalog.config_path = std::move(configured.config_path);
  catalog.folder = folder;
  AdoptStem(choice.files.front(), catalog);
  if (choice.files.front().starts_with("consolidated")) NoteParams(folder, catalog);
  ReportLooseFiles(choice, catalog);
  return catalog;
}

void AdoptFolder(const io::Location& file, Catalog& catalog) {
  const io::Location folder = file.parent();
  const auto name = ParseWeightsName(file.name());
  if (file.name().starts_with("consolidated")) NoteParams(folder, catalog);
  if (!name || !(folder / "config.json").Exists()) return;
  if (name->is_standard()) {
    ReadConfig(folder, catalog);
    catalog.folder = folder;
    AdoptStem(file.name(), catalog);
  } else if (std::ranges::any_of(catalog.tensors, MayNeedConfig)) {
    // The config may say how the file is quantized, but the folder may hold anything else too.
    ReadConfig(folder, catalog);
  }
}

io::Location ResolveHubCache(const io::Location& folder) {
  const io::Location snapshots = folder / "snapshots";
  // A copy that followed the links has no need of "blobs".
  if (!snapshots.IsFolder() || (!(folder / "blobs").IsFolder() && !(folder / "refs").IsFolder())) {
    return folder;
  }
  if (const io::Location ref = folder / "refs" / "main"; ref.IsFile()) {
    std::string commit = ref.Open()->ReadAll(1024);
    commit.erase(commit.find_last_not_of(" \r\n") + 1);
    return snapshots.Inside(commit, ref.key());
  }
  const std::vector<std::string> commits = snapshots.List();
  return commits.size() == 1 ? snapshots / commits[0] : snapshots;
}

io::Location ModelFolderAt(const io::Location& path) {
  return path.name() == "config.json" ? path.parent() : ResolveHubCache(path);
}

}  // namespace tensorhaul::formats::hf_folder
