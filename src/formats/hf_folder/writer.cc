#include "formats/hf_folder/writer.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/runs.h"
#include "formats/safetensors/writer.h"
#include "io/source.h"
#include "io/store.h"

namespace tensorhaul::formats::hf_folder {
namespace {

// Where each shard starts, and then the end.
std::vector<size_t> ShardStarts(std::span<const TensorSpec> specs, int64_t max_size) {
  std::vector<size_t> starts = {0};
  int64_t filled = 0;
  for (size_t i = 0, next = 0; i < specs.size(); i = next) {
    int64_t size = 0;
    while (next < specs.size() && specs[next].group == specs[i].group)
      size += specs[next++].size_bytes;
    if (filled > 0 && filled + size > max_size) {
      starts.push_back(i);
      filled = 0;
    }
    filled += size;
  }
  starts.push_back(specs.size());
  return starts;
}

// A model is of no use without its tokenizer, while a missing picture does no harm.
void CheckIsPresent(const io::Location& path) {
  constexpr auto kNeeded =
      std::to_array<std::string_view>({".json", ".model", ".tiktoken", ".txt"});
  const io::SourcePtr file = path.Open();
  if (std::ranges::any_of(kNeeded,
                          [&](std::string_view end) { return path.key().ends_with(end); })) {
    RefuseLfsPointer(file->ReadString(0, std::min<int64_t>(file->size(), 64)), path);
  }
}

// Adds the files below `root / relative`. False if weights are among them.
bool ListSubfolder(const io::Location& root, const std::string& relative,
                   std::vector<std::string>& files) {
  // Links may lead in a circle.
  constexpr int kMostLevels = 8;
  if (std::ranges::count(relative, '/') >= kMostLevels) return false;
  for (const std::string& name : (root / relative).List()) {
    if (IsAnyWeightsName(name)) return false;
    if (name.starts_with('.') || name == "__pycache__") continue;
    const std::string inner = fmt::format("{}/{}", relative, name);
    const io::EntryKind kind = (root / inner).Examine();
    if (kind == io::EntryKind::kFile) files.push_back(inner);
    if (kind == io::EntryKind::kFolder && !ListSubfolder(root, inner, files)) return false;
  }
  return true;
}

}  // namespace

Layout LayOut(std::span<const TensorSpec> specs, const FolderStyle& style,
              const std::string& path) {
  const std::vector<size_t> starts = ShardStarts(specs, style.max_shard_size);
  const size_t count = starts.size() - 1;
  Layout layout;
  Json weight_map = Json::Object();
  int64_t total_size = 0;
  for (size_t s = 0; s < count; ++s) {
    FileLayout file = safetensors::LayOut(specs, starts[s], starts[s + 1], style.metadata, path);
    file.name = count == 1 ? style.stem + ".safetensors"
                           : fmt::format("{}-{:05}-of-{:05}.safetensors", style.stem, s + 1, count);
    for (size_t i = starts[s]; i < starts[s + 1]; ++i) {
      weight_map.Append(Json::String(file.name), specs[i].name);
      total_size += specs[i].size_bytes;
    }
    layout.push_back(std::move(file));
  }
  if (specs.empty()) return layout;
  std::ranges::sort(weight_map.members(), {}, &Json::Member::key);
  Json totals = Json::Object();
  totals.Set("total_parameters", Json::Int(style.parameters))
      .Set("total_size", Json::Int(total_size));
  for (const auto& [key, value] : style.index_metadata.members()) totals.Set(key, value);
  Json index = Json::Object();
  index.Set("metadata", std::move(totals)).Set("weight_map", std::move(weight_map));
  layout.push_back(
      FileLayout::OfText(style.stem + ".safetensors.index.json", index.Dump(2) + "\n"));
  return layout;
}

SideFiles ListSideFiles(const io::Location& folder) {
  SideFiles side;
  for (const std::string& name : folder.List()) {
    if (name == "config.json" || name == "__pycache__" || IsMarkOfRun(name) ||
        (name.starts_with('.') && name != ".gitattributes")) {
      continue;
    }
    std::vector<std::string> files;
    const io::EntryKind kind = (folder / name).Examine();
    if (kind == io::EntryKind::kSpecial) continue;
    if (kind != io::EntryKind::kFolder && !IsAnyWeightsName(name)) {
      CheckIsPresent(folder / name);
      side.copied.push_back(name);
    } else if (kind == io::EntryKind::kFolder && ListSubfolder(folder, name, files)) {
      side.copied.insert(side.copied.end(), files.begin(), files.end());
    } else if (!name.ends_with(".index.json") && !IsTrainingState(name)) {
      side.skipped.push_back(name);
    }
  }
  return side;
}

}  // namespace tensorhaul::formats::hf_folder
