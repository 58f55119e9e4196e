#include "catalog/files_read.h"

#include <algorithm>

namespace tensorhaul {

FilesRead::FilesRead(const Catalog& catalog) {
  for (const StoredPtr& tensor : catalog.tensors) {
    for (const auto* chunks : {&tensor->chunks, &tensor->spare_chunks}) {
      for (const Chunk& chunk : *chunks) names_.insert(chunk.source->name());
    }
  }
}

bool FilesRead::Include(const io::Location& folder, const std::string& relative) const {
  // The hub's files may have been read from its cache.
  const auto is_cached_copy = [&](std::string_view file) { return file.ends_with('/' + relative); };
  if (folder.store().is_remote() && std::ranges::any_of(names_, is_cached_copy)) return true;
  const std::string path = (folder / relative).key();
  const auto inside = names_.lower_bound(path + "/");
  return names_.contains(path) || (inside != names_.end() && inside->starts_with(path + "/"));
}

}  // namespace tensorhaul
