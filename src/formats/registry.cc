#include "formats/registry.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "catalog/value_tree.h"
#include "formats/dcp/hf_distributed.h"
#include "formats/dcp/reader.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/reader.h"
#include "formats/hf_folder/runs.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors_per_rank/shard_metadata.h"
#include "formats/torch/reader.h"
#include "formats/torch_per_rank/reader.h"
#include "formats/unrecognised.h"
#include "io/folder.h"
#include "io/local/atomic_output.h"

namespace tensorhaul::formats {
namespace {

namespace fs = std::filesystem;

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
  if (dcp::IsPieceFileName(fs::path(source->name()).filename().string())) {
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
  Catalog (*read)(const fs::path& folder);
};

constexpr auto kFolderFormats = std::to_array<FolderFormat>({
    {dcp::IsFileName, dcp::OpenFolder},
    // What we write comes first, since replacing a checkpoint leaves the others' files.
    {safetensors_per_rank::IsFileName, safetensors_per_rank::OpenFolder},
    {[](std::string_view name) { return torch_per_rank::FileName::Parse(name).has_value(); },
     torch_per_rank::OpenFolder},
    {dcp::IsPieceFileName, dcp::OpenPieces},
});

bool IsModelFileName(const std::string& name) {
  const auto weights = hf_folder::ParseWeightsName(name);
  return weights && weights->is_standard();
}

Catalog WithConfig(Catalog catalog, const fs::path& folder) {
  // verl keeps the config and the tokenizer in a subfolder.
  for (const fs::path& model : {folder / "huggingface", folder}) {
    if (catalog.config.is_null() && io::Exists(model / "config.json"))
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

Catalog ReadFolder(const fs::path& folder, const SourceOptions& options, bool may_descend = true) {
  const std::vector<std::string> entries = io::ListFolder(folder);
  // A model's own weight files win, as they do for its loader.
  if (options.weights.empty() && options.variant.empty() &&
      std::ranges::none_of(entries, IsModelFileName)) {
    for (const FolderFormat& format : kFolderFormats) {
      if (std::ranges::any_of(entries, format.marks))
        return WithConfig(format.read(folder), folder);
    }
    // Only once, since links may lead in a circle.
    if (const auto inner =
            may_descend ? hf_folder::FindInnerModel(folder, entries) : std::nullopt) {
      const fs::path model = folder / inner->folder;
      Catalog catalog;
      io::ReadOneVersion(model, [&] { catalog = ReadFolder(model, options, false); });
      if (!inner->subtree.empty()) EnterSubtree(inner->subtree, catalog);
      return WithConfig(std::move(catalog), folder);
    }
  }
  return hf_folder::ReadFolder(folder, entries, options, ReadFile);
}

Catalog ReadPath(const fs::path& path, SourceOptions options) {
  if (io::IsFolder(path)) return ReadFolder(hf_folder::ResolveHubCache(path), options);
  const io::SourcePtr file = io::OpenFile(path);
  if (!options.weights.empty() || !options.variant.empty()) {
    Fail(ErrorKind::kInvalidArgument, path.string(),
         "this is a file, but `weights` and `variant` pick among those of a folder");
  }
  if (path.extension() == ".json" &&
      path.filename().string().find(".index.") != std::string::npos) {
    options.weights = path.filename().string();
    return ReadFolder(path.has_parent_path() ? path.parent_path() : ".", options);
  }
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::string name = path.filename().string();
  if (dcp::IsMetadataName(name)) return WithConfig(dcp::OpenFolder(folder), folder);
  if (name.ends_with(".distcp")) {
    Fail(ErrorKind::kInvalidArgument, path.string(),
         "this is one file of a DCP checkpoint; pass its folder");
  }
  Catalog catalog = ReadFile(file);
  const auto is_part = [](const StoredPtr& t) { return t->unreadable == torch::kOneRanksPart; };
  if (const auto member = torch_per_rank::FileName::Parse(name);
      member && std::ranges::any_of(catalog.tensors, is_part)) {
    catalog = torch_per_rank::OpenSet(folder, *member);
    return member->stem == "model" ? WithConfig(std::move(catalog), folder) : catalog;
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

bool IsCheckpointFile(const fs::path& path) {
  const std::string head = ReadHead(*io::OpenFile(path));
  return std::ranges::any_of(kFileFormats,
                             [&](const FileFormat& format) { return format.sniff(head); });
}

bool IsRanksFileName(std::string_view name) {
  return std::ranges::any_of(kFolderFormats,
                             [&](const FolderFormat& format) { return format.marks(name); });
}

void AdoptModelFolder(const fs::path& folder, Catalog& catalog) {
  hf_folder::ReadConfig(folder, catalog);
  catalog.folder = folder;
}

Catalog ReadCheckpoint(const fs::path& path, const SourceOptions& options) {
  Catalog catalog;
  const auto read = [&] { catalog = ReadPath(path, options); };
  if (!io::IsFile(path)) {
    io::ReadOneVersion(path, read);
  } else if (path.extension() == ".json" || dcp::IsMetadataName(path.filename().string())) {
    io::ReadOneVersion(path.has_parent_path() ? path.parent_path() : ".", read);
  } else {
    read();
  }
  catalog.path = path.string();
  if (std::ssize(catalog.tensors) > kMaxTensors) {
    Fail(ErrorKind::kUnsupported, catalog.path, "holds more than {} tensors", kMaxTensors);
  }
  return catalog;
}

}  // namespace tensorhaul::formats
