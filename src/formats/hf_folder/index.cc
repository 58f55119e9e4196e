#include "formats/hf_folder/index.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "catalog/catalog.h"
#include "io/folder.h"
#include "io/source.h"

namespace tensorhaul::formats::hf_folder {
namespace {

// A parsed value takes fifty times the bytes of a short spelling, so they are counted first.
bool HasTooManyValues(std::string_view text) {
  if (std::ranges::count(text, ',') < kMaxTensors) return false;
  int64_t commas = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == ',' && !in_string) ++commas;
    if (text[i] == '\\') ++i;
  }
  return commas >= kMaxTensors;
}

}  // namespace

void RefuseLfsPointer(std::string_view head, const std::filesystem::path& path) {
  if (head.starts_with("version https://git-lfs")) {
    Fail(ErrorKind::kCorrupt, path.string(),
         "this is a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
}

Json ReadJsonFile(const std::filesystem::path& path) {
  constexpr int64_t kMaxJsonBytes = 256'000'000;
  const std::string text = io::ReadSmallFile(path, kMaxJsonBytes);
  RefuseLfsPointer(text, path);
  if (HasTooManyValues(text)) {
    Fail(ErrorKind::kUnsupported, path.string(),
         "lists more than the limit of {} tensors or values", kMaxTensors);
  }
  Json json = Json::Parse(text, path.string());
  if (!json.is_object()) Fail(ErrorKind::kCorrupt, path.string(), "not a JSON object");
  return json;
}

Index ReadIndex(const std::filesystem::path& path) {
  Json json = ReadJsonFile(path);
  Json* const map = json.Find("weight_map");
  if (map == nullptr || !map->is_object()) {
    Fail(ErrorKind::kCorrupt, path.string(),
         "not an index of weights, since it has no \"weight_map\" object");
  }
  Index index;
  if (Json* const metadata = json.Find("metadata"); metadata != nullptr && metadata->is_object()) {
    metadata->Erase("total_parameters");
    metadata->Erase("total_size");
    if (!metadata->members().empty()) index.metadata = std::move(*metadata);
  }
  index.entries.reserve(map->members().size());
  std::unordered_map<std::string_view, size_t> numbers;
  for (Json::Member& member : map->members()) {
    const auto file = member.value.AsString();
    if (!file) {
      Fail(ErrorKind::kCorrupt, path.string(), "tensor {} has no file name", Quoted(member.key));
    }
    const auto [number, is_new] = numbers.try_emplace(*file, index.files.size());
    if (is_new) {
      io::PathInside({}, *file, path.string());
      index.files.emplace_back(*file);
    }
    index.entries.push_back({std::move(member.key), number->second});
  }
  return index;
}

}  // namespace tensorhaul::formats::hf_folder
