#include "formats/hf_folder/index.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "catalog/catalog.h"
#include "io/source.h"
#include "io/store.h"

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

void RefuseLfsPointer(std::string_view head, const io::Location& path) {
  if (head.starts_with("version https://git-lfs")) {
    Fail(ErrorKind::kCorrupt, path.key(),
         "this is a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
}

Json ReadJsonFile(const io::Location& path) {
  constexpr int64_t kMaxJsonBytes = 256'000'000;
  const std::string text = path.Open()->ReadAll(kMaxJsonBytes);
  RefuseLfsPointer(text, path);
  if (HasTooManyValues(text)) {
    Fail(ErrorKind::kUnsupported, path.key(), "lists more than the limit of {} tensors or values",
         kMaxTensors);
  }
  Json json = Json::Parse(text, path.key());
  if (!json.is_object()) Fail(ErrorKind::kCorrupt, path.key(), "not a JSON object");
  return json;
}

Index ReadIndex(const io::Location& path) {
  Json json = ReadJsonFile(path);
  Json* const map = json.Find("weight_map");
  if (map == nullptr || !map->is_object()) {
    Fail(ErrorKind::kCorrupt, path.key(),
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
      Fail(ErrorKind::kCorrupt, path.key(), "tensor {} has no file name", Quoted(member.key));
    }
    const auto [number, is_new] = numbers.try_emplace(*file, index.files.size());
    if (is_new) {
      io::CheckStaysInside(*file, path.key());
      index.files.emplace_back(*file);
    }
    index.entries.push_back({std::move(member.key), number->second});
  }
  return index;
}

}  // namespace tensorhaul::formats::hf_folder
