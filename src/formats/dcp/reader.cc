#include "formats/dcp/reader.h"

#include <algorithm>
#include <deque>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/coverage.h"
#include "formats/dcp/items.h"
#include "formats/dcp/metadata.h"
#include "formats/dcp/nesting.h"
#include "formats/run_settings.h"
#include "formats/torch/reader.h"
#include "io/store.h"

namespace tensorhaul::formats::dcp {
namespace {

using pickle::Node;
using Opener = std::function<io::SourcePtr(const std::string&)>;

// One name of the flattened state dict.
struct Entry {
  std::string name;
  const Node* path;  // In planner_data.
  bool is_tensor;
  StoredTensor tensor{};
  std::vector<Item> copies{};  // Of a bytes item: one from each rank that saved it.
};

class Assembler {
 public:
  Assembler(const std::string& path, const Opener& open) : open_(open) {
    catalog_.format = "dcp";
    catalog_.path = path;
  }

  void Add(const io::Source& file) {
    const Metadata& metadata = metadata_.emplace_back(file);
    budget_ += metadata.size();
    AddStrings(metadata, metadata.own_metadata(), catalog_.metadata);
    AddStrings(metadata, metadata.key_types(), catalog_.lost_types.keys);
    AddStrings(metadata, metadata.tensor_types(), catalog_.lost_types.tensors);
    const Node& entries = metadata.entries();
    for (size_t i = 0; i < entries.items.size(); i += 2) {
      const std::string name(metadata.Name(*entries.items[i]));
      const Node& description = *entries.items[i + 1];
      const bool is_tensor = description["chunks"].is_sequence();
      const auto [known, is_new] = numbers_.emplace(name, entries_.size());
      if (is_new) entries_.push_back({name, metadata.PathOf(name), is_tensor});
      Entry& entry = entries_[known->second];
      if (entry.is_tensor != is_tensor) FailDisagreement(metadata, name);
      if (is_tensor) {
        AddChunks(metadata, description, entry, is_new);
      } else {
        unclaimed_bytes_ -= entry.copies.emplace_back(ItemAt(metadata, name, {})).bytes.size;
        if (unclaimed_bytes_ < 0) {
          Fail(ErrorKind::kCorrupt, metadata.path(),
               "its values overlap: with {}, they take more bytes than their files have",
               Quoted(name));
        }
      }
    }
  }

  Catalog Finish() {
    UniqueNames names;
    for (const Entry& entry : entries_) {
      if (entry.is_tensor) names.Claim(entry.name, catalog_.path, catalog_.warnings);
    }
    PreloadValues();
    Nesting nesting(std::ssize(entries_));
    for (Entry& entry : entries_) {
      if (!entry.is_tensor) {
        nesting.Add(entry.name, *entry.path, ReadValue(entry, names));
        continue;
      }
      MergePieces(entry.tensor, catalog_.path);
      catalog_.tensors.push_back(std::make_shared<StoredTensor>(std::move(entry.tensor)));
      nesting.Add(entry.name, *entry.path, Value::TensorNamed(entry.name));
    }
    if (!differing_.empty()) {
      catalog_.warnings.push_back(
          fmt::format("the ranks saved different values of {}; the lowest rank's are used",
                      QuotedList(differing_)));
    }
    catalog_.tree = std::make_shared<Value>(nesting.Finish());
    return std::move(catalog_);
  }

 private:
  [[noreturn]] static void FailDisagreement(const Metadata& metadata, const std::string& name) {
    Fail(ErrorKind::kCorrupt, metadata.path(),
         "disagrees with an earlier rank on the kind, dtype or shape of {}", Quoted(name));
  }

  // A run has hundreds of small values, and reading each takes several requests otherwise.
  void PreloadValues() const {
    constexpr int64_t kMostValueBytes = int64_t{64} << 10;
    std::vector<io::Range> ranges;
    for (const Entry& entry : entries_) {
      for (const Item& copy : entry.copies) {
        const auto& [source, offset, size] = copy.bytes;
        if (source->costs().is_remote && size <= kMostValueBytes)
          ranges.push_back({source.get(), offset, size});
      }
    }
    if (!ranges.empty()) ranges[0].source->Preload(ranges);
  }

  void AddStrings(const Metadata& metadata, const Node& dict,
                  std::map<std::string, std::string>& strings) {
    for (size_t i = 0; dict.is_dict() && i < dict.items.size(); i += 2) {
      budget_ -= std::ssize(dict.items[i + 1]->text);
      if (budget_ >= 0) strings.emplace(metadata.Name(*dict.items[i]), dict.items[i + 1]->text);
    }
  }

  Item ItemAt(const Metadata& metadata, const std::string& name, const Dims& origin) {
    const auto place = metadata.PlaceOf(name, origin);
    if (!place) {
      Fail(ErrorKind::kCorrupt, metadata.path(), "{} has a hole: no file holds its part at {}",
           Quoted(name), FormatDims(origin));
    }
    const auto& [file_name, offset, length, is_zstd, unknown_transform] = *place;
    io::SourcePtr& file = files_[file_name];
    if (file == nullptr) {
      file = open_(std::string(file_name));
      unclaimed_bytes_ += file->size();
    }
    if (offset < 0 || length < 0 || length > file->size() - offset) {
      Fail(ErrorKind::kTruncated, file->name(),
           "truncated: {} needs {} bytes at offset {}, but the file has {}", Quoted(name), length,
           offset, file->size());
    }
    if (unknown_transform) {
      Fail(ErrorKind::kUnsupported, metadata.path(), "{} went through the unknown transform {}",
           Quoted(name), Quoted(*unknown_transform));
    }
    return {{file, offset, length}, is_zstd};
  }

  void AddChunks(const Metadata& metadata, const Node& description, Entry& entry, bool is_new) {
    StoredTensor described{.name = entry.name};
    // The state of TensorProperties is a tuple that starts with the dtype and the layout.
    const Node& properties = description["properties"];
    const bool positional = properties.state != nullptr && properties.state->is_sequence();
    torch::SetDType(described, positional ? properties.state->at(0) : properties["dtype"],
                    metadata.path());
    torch::SetShape(described, description["size"], metadata.path());
    if (is_new) entry.tensor = described;
    StoredTensor& tensor = entry.tensor;
    if (described.dtype != tensor.dtype || described.shape != tensor.shape) {
      FailDisagreement(metadata, entry.name);
    }
    const auto items =
        std::make_shared<const ItemsOfTensor>(ItemsOfTensor{items_, entry.name, tensor.dtype});
    for (const Node* chunk : description["chunks"].items) {
      std::optional<Box> box = metadata.BoxOf(*chunk);
      // Each chunk takes dozens of bytes, unless the pickle uses one list of them over and over.
      budget_ -= 8;
      if (!box || budget_ < 0) {
        Fail(ErrorKind::kCorrupt, metadata.path(), "tensor {} has a malformed chunk",
             Quoted(entry.name));
      }
      if (std::ranges::count(box->shape, 0) > 0) continue;
      Item item = ItemAt(metadata, entry.name, box->origin);
      tensor.chunks.push_back(DeferredChunk(items, std::move(*box), std::move(item)));
    }
  }

  Value ReadValue(const Entry& entry, UniqueNames& names) {
    inflate_budget_ +=
        std::min(entry.copies[0].bytes.size, pickle::kMaxBytes) * zip::kMaxPickleRatio;
    const io::Extent bytes =
        items_->Open(entry.copies[0], std::min(inflate_budget_, pickle::kMaxBytes));
    inflate_budget_ -= bytes.size;
    if (std::ranges::any_of(entry.copies.begin() + 1, entry.copies.end(), [&](const Item& other) {
          return !SameBytes(other.bytes, entry.copies[0].bytes);
        })) {
      differing_.push_back(entry.name);
    }
    torch::Container container(bytes, items_->inflater());
    torch::Saved saved = torch::ReadSaved(container, entry.name, names, tree_slack_);
    tree_slack_ -= saved.slack_used;
    torch::AddWholeTensors(saved, catalog_);
    return std::move(saved.tree);
  }

  const Opener& open_;
  Catalog catalog_;
  std::shared_ptr<ItemReader> items_ = std::make_shared<ItemReader>();
  std::deque<Metadata> metadata_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> numbers_;
  std::unordered_map<std::string_view, io::SourcePtr> files_;
  std::vector<std::string> differing_;
  int64_t budget_ = 0;  // What the pickles may still expand to, in their own bytes.
  // All bytes items share these, or many small ones could add up to any cost.
  int64_t unclaimed_bytes_ = 0;
  int64_t inflate_budget_ = int64_t{64} << 20;
  int64_t tree_slack_ = torch::kTreeSlack;
};

// Ranks may save different keys, so a missing one need not leave a hole in any tensor.
void CheckEveryRankFinished(const io::Location& folder, const std::vector<std::string>& entries) {
  int64_t last = 0;
  for (const std::string& entry : entries) {
    for (const std::string_view pattern : {"__*.metadata", "__*_*.distcp"}) {
      const auto parts = MatchGlob(pattern, entry);
      if (parts) last = std::max(last, ParseCount(parts->front()).value_or(0));
    }
  }
  for (int64_t rank = 0; rank <= last; ++rank) {
    const std::string name = fmt::format("__{}.metadata", rank);
    if ((folder / name).Exists()) continue;
    Fail(ErrorKind::kNotFound, folder.key(),
         "{} is missing: rank {} did not finish its save, or a copy left the file out", name, rank);
  }
}

}  // namespace

bool IsMetadataName(std::string_view name) {
  const auto rank = MatchGlob("__*.metadata", name);
  return name == ".metadata" || (rank && ParseCount(rank->front()));
}

bool IsFileName(std::string_view name) { return IsMetadataName(name) || name.ends_with(".distcp"); }

Catalog Open(std::span<const io::SourcePtr> metadata, const std::string& path, const Opener& open) {
  Assembler assembler(path, open);
  for (const io::SourcePtr& file : metadata) assembler.Add(*file);
  return assembler.Finish();
}

Catalog OpenFolder(const io::Location& folder) {
  std::vector<std::string> names = {".metadata"};
  if (!(folder / names[0]).Exists()) {
    names = folder.List();
    if (std::ranges::any_of(names, IsMetadataName)) CheckEveryRankFinished(folder, names);
    std::erase_if(names, [](const std::string& name) { return !IsMetadataName(name); });
  }
  if (names.empty()) {
    Fail(ErrorKind::kNotFound, folder.key(),
         "has DCP data files but no .metadata, which is written last; the save did not finish, or "
         "a copy left out hidden files");
  }
  std::vector<io::SourcePtr> metadata;
  metadata.reserve(names.size());
  for (const std::string& name : names) metadata.push_back((folder / name).Open());
  Catalog catalog = Open(metadata, folder.key(), [&](const std::string& name) {
    return folder.Inside(name, metadata[0]->name()).Open();
  });
  NoteMegatronArguments(folder, catalog);
  return catalog;
}

}  // namespace tensorhaul::formats::dcp
