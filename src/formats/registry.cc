#include "formats/registry.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "catalog/value_tree.h"
#include "formats/dcp/hf_distributed.h"
#include "formats/dcp/reader.h"
#include "formats/deepspeed/reader.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/reader.h"
#include "formats/hf_folder/runs.h"
#include "formats/model_parallel/reader.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors_per_rank/shard_metadata.h"
#include "formats/torch/reader.h"
#include "formats/torch_per_rank/numbered.h"
#include "formats/torch_per_rank/reader.h"
#include "formats/unrecognised.h"
#include "io/store.h"

namespace tensorhaul::formats {
namespace {

std::string ReadHead(const io::Source& source) {
  constexpr int64_t kHeadBytes = 512;
  return source.ReadString(0, std::min(source.size(), kHeadBytes));
}

struct FileFormat {
  std::string_view name;
  bool (*sniff)(std::string_view head);
  Catalog (*read)(const io::SourcePtr& source);
};

// One rank's pieces must not pass for whole tensors.
Catalog ReadSafetensors(const io::SourcePtr& source) {
  Catalog catalog = safetensors::Read(source);
  safetensors_per_rank::NoteLoneFile(catalog, source->name());
  if (!dcp::HoldsPieces(catalog)) return catalog;
  catalog = dcp::JoinPieces({catalog}, source->name());
  if (dcp::IsPieceFileName(source->name().substr(source->name().rfind('/') + 1))) {
    catalog.warnings.push_back(Printable(source->name()) +
                               ": holds one rank's pieces; open its folder for whole tensors");
  }
  return catalog;
}

constexpr auto kFileFormats = std::to_array<FileFormat>({
    {"safetensors", safetensors::Sniff, ReadSafetensors},
    {"torch", torch::Sniff, torch::OpenFile},
});

// A layout that ranks write. Any one file of such a name marks the folder.
struct FolderFormat {
  bool (*marks)(std::string_view file_name);
  Catalog (*read)(const io::Location& folder);
};

constexpr auto kFolderFormats = std::to_array<FolderFormat>({
    {dcp::IsFileName, dcp::OpenFolder},
    // What we write comes first, since replacing a checkpoint leaves the others' files.
    {safetensors_per_rank::IsFileName, safetensors_per_rank::OpenFolder},
    {[](std::string_view name) { return torch_per_rank::FileName::Parse(name).has_value(); },
     torch_per_rank::OpenFolder},
    {dcp::IsPieceFileName, dcp::OpenPieces},
});

// A layout that only the contents of its files reveal. Each gives nothing for another folder.
using FolderReader = std::optional<Catalog> (*)(const io::Location& folder,
                                                const std::vector<std::string>& entries,
                                                const HeaderLoop& loop);

constexpr auto kReadersByContent = std::to_array<FolderReader>(
    {deepspeed::OpenFolder, model_parallel::OpenFolder, torch_per_rank::OpenNumberedFolder});

bool IsModelFileName(const std::string& name) {
  const auto weights = hf_folder::ParseWeightsName(name);
  return weights && weights->is_standard();
}

Catalog WithConfig(Catalog catalog, const io::Location& folder) {
  // verl keeps the config and the tokenizer in a subfolder.
  for (const io::Location& model : {folder / "huggingface", folder}) {
    if (catalog.config.is_null() && (model / "config.json").Exists())
      AdoptModelFolder(model, catalog);
  }
  return catalog;
}

// Takes `key` off the names, if all tensors lie under it.
void EnterSubtree(const std::string& key, Catalog& catalog) {
  const std::string prefix = key + ".";
  const auto is_inside = [&](const StoredPtr& tensor) { return tensor->name.starts_with(prefix); };
  if (!std::ranges::all_of(catalog.tensors, is_inside)) return;
  for (StoredPtr& tensor : catalog.tensors) {
    auto renamed = std::make_shared<StoredTensor>(*tensor);
    renamed->name.erase(0, prefix.size());
    tensor = std::move(renamed);
  }
  if (catalog.tree) catalog.tree = std::make_shared<Value>(SelectSubtree(*catalog.tree, key));
}

Catalog ReadFolder(const io::Location& folder, const SourceOptions& options, const HeaderLoop& loop,
                   bool may_descend = true) {
  const std::vector<std::string> entries = folder.List();
  // A model's own weight files win, as they do for its loader.
  if (options.weights.empty() && options.variant.empty() &&
      std::ranges::none_of(entries, IsModelFileName)) {
    for (const FolderFormat& format : kFolderFormats) {
      if (std::ranges::any_of(entries, format.marks))
        return WithConfig(format.read(folder), folder);
    }
    for (const FolderReader read : kReadersByContent) {
      if (auto catalog = read(folder, entries, loop))
        return WithConfig(std::move(*catalog), folder);
    }
    // Only once, since links may lead in a circle.
    if (const auto inner =
            may_descend ? hf_folder::FindInnerModel(folder, entries) : std::nullopt) {
      const std::string model = (folder / inner->folder).key();
      Catalog catalog;
      folder.store().ReadOneVersion(model, [&](const io::Store& store) {
        catalog = ReadFolder({store, model}, options, loop, false);
      });
      // The files of its folder are read later, and through the outer store.
      if (!catalog.folder.empty()) catalog.folder = {folder.store(), catalog.folder.key()};
      if (!inner->subtree.empty()) EnterSubtree(inner->subtree, catalog);
      return WithConfig(std::move(catalog), folder);
    }
  }
  return hf_folder::ReadFolder(
      folder, entries, options, [&](const std::vector<io::Location>& files) {
        std::vector<Catalog> catalogs(files.size());
        loop(std::ssize(files), [&](int64_t i) { catalogs[i] = ReadFile(files[i].Open()); });
        return catalogs;
      });
}

Catalog ReadPath(const io::Location& path, SourceOptions options, const HeaderLoop& loop) {
  if (path.IsFolder()) return ReadFolder(hf_folder::ResolveHubCache(path), options, loop);
  const io::SourcePtr file = path.Open();
  if (!options.weights.empty() || !options.variant.empty()) {
    Fail(ErrorKind::kInvalidArgument, path.key(),
         "this is a file, but `weights` and `variant` pick among those of a folder");
  }
  const io::Location folder = path.parent();
  const std::string name = path.name();
  if (name.ends_with(".json") && name.find(".index.") != std::string::npos) {
    options.weights = name;
    return ReadFolder(folder, options, loop);
  }
  if (dcp::IsMetadataName(name)) return WithConfig(dcp::OpenFolder(folder), folder);
  if (name.ends_with(".distcp")) {
    Fail(ErrorKind::kInvalidArgument, path.key(),
         "this is one file of a DCP checkpoint; pass its folder");
  }
  Catalog catalog = ReadFile(file);
  if (torch_per_rank::HoldsParts(catalog)) {
    if (const auto member = torch_per_rank::FileName::Parse(name)) {
      catalog = torch_per_rank::OpenSet(folder, *member);
      return member->stem == "model" ? WithConfig(std::move(catalog), folder) : catalog;
    }
    if (auto set = torch_per_rank::OpenNumberedSet(path)) return std::move(*set);
  }
  hf_folder::AdoptFolder(path, catalog);
  return catalog;
}

}  // namespace

Catalog ReadFile(const io::SourcePtr& source) {
  const std::string head = ReadHead(*source);
  for (const FileFormat& format : kFileFormats) {
    if (!format.sniff(head)) continue;
    Catalog catalog = format.read(source);
    catalog.format = format.name;
    return catalog;
  }
  FailUnrecognised(source->name(), head);
}

bool IsCheckpointFile(const io::Location& path) {
  const std::string head = ReadHead(*path.Open());
  return std::ranges::any_of(kFileFormats,
                             [&](const FileFormat& format) { return format.sniff(head); });
}

bool IsRanksFileName(std::string_view name) {
  return std::ranges::any_of(kFolderFormats,
                             [&](const FolderFormat& format) { return format.marks(name); });
}

void AdoptModelFolder(const io::Location& folder, Catalog& catalog) {
  hf_folder::ReadConfig(folder, catalog);
  catalog.folder = folder;
}

void ReadCheckpoint(const io::Location& path, const SourceOptions& options, const HeaderLoop& loop,
                    const std::function<void(Catalog)>& use) {
  const auto read = [&](const io::Store& store) {
    Catalog catalog = ReadPath({store, path.key()}, options, loop);
    catalog.path = path.key();
    catalog.store = store.shared_from_this();
    if (std::ssize(catalog.tensors) > kMaxTensors) {
      Fail(ErrorKind::kUnsupported, catalog.path, "holds more than {} tensors", kMaxTensors);
    }
    use(std::move(catalog));
  };
  if (!path.IsFile()) {
    path.store().ReadOneVersion(path.key(), read);
  } else if (path.key().ends_with(".json") || dcp::IsMetadataName(path.name())) {
    path.store().ReadOneVersion(path.parent().key(), read);
  } else {
    read(path.store());
  }
}

}  // namespace tensorhaul::formats
