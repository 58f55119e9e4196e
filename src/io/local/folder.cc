#include "io/local/folder.h"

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

}  // namespace tensorhaul::io
