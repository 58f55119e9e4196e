#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tensorhaul::io {

// The names in a folder, in natural order.
std::vector<std::string> ListFolder(const std::filesystem::path& folder);

// These follow symbolic links, and are false for what cannot be examined.
bool IsFolder(const std::filesystem::path& path);
bool IsFile(const std::filesystem::path& path);

// True for a dangling link too.
bool Exists(const std::filesystem::path& path);

}  // namespace tensorhaul::io
