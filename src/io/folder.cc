#include "io/folder.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::io {

namespace fs = std::filesystem;

std::vector<std::string> ListFolder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end;
       !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) FailSystem(folder.string(), "list the folder", error.value());
  std::ranges::sort(names, NaturalLess);
  return names;
}

bool IsFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

fs::path PathInside(const fs::path& folder, std::string_view name, std::string_view named_by) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.is_absolute() ||
      std::ranges::count(relative, fs::path("..")) > 0) {
    Fail(ErrorKind::kCorrupt, named_by, "names the file {}, which is not inside its folder",
         Quoted(name));
  }
  return folder / relative;
}

}  // namespace tensorhaul::io
