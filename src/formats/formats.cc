#include "formats/formats.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "formats/hf/reader.h"
#include "formats/mistakes.h"
#include "formats/safetensors/header.h"
#include "io/folder.h"

namespace tensorhaul::formats {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kHeadBytes = 512;

struct FileFormat {
  std::string_view name;
  bool (*sniff)(std::string_view head);
  Catalog (*read)(const io::SourcePtr& source);
};

constexpr auto kFileFormats = std::to_array<FileFormat>({
    {"safetensors", safetensors::Sniff, safetensors::Read},
});

Catalog ReadFolder(const fs::path& folder, const SourceOptions& options) {
  return hf::ReadFolder(folder, io::ListFolder(folder), options, ReadFile);
}

Catalog ReadPath(const fs::path& path, SourceOptions options) {
  if (io::IsFolder(path)) return ReadFolder(hf::ResolveHubCache(path), options);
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
  Catalog catalog = ReadFile(file);
  hf::AdoptFolder(path, catalog);
  return catalog;
}

}  // namespace

Catalog ReadFile(const io::SourcePtr& source) {
  const std::string head = source->ReadString(0, std::min(source->size(), kHeadBytes));
  for (const FileFormat& format : kFileFormats) {
    if (!format.sniff(head)) continue;
    Catalog catalog = format.read(source);
    catalog.format = format.name;
    return catalog;
  }
  FailUnrecognised(source->name(), head);
}

Catalog ReadCheckpoint(const fs::path& path, const SourceOptions& options) {
  Catalog catalog = ReadPath(path, options);
  catalog.path = path.string();
  if (std::ssize(catalog.tensors) > kMaxTensors) {
    Fail(ErrorKind::kUnsupported, catalog.path, "holds more than {} tensors", kMaxTensors);
  }
  return catalog;
}

}  // namespace tensorhaul::formats
