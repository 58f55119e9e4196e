#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tensorhaul::io {

// The names in a folder, in natural order.
std::vector<std::string> ListFolder(const std::filesystem::path& folder);

// These follow symbolic links, and are false for what cannot be examined.
bool IsFolder(const std::filesystem::path& path);
bool IsFile(const std::filesystem::path& path);

// True for a dangling link too.
bool Exists(const std::filesystem::path& path);

// `folder / name` for a name that the file `named_by` gave. Throws if it leads out of the folder.
std::filesystem::path PathInside(const std::filesystem::path& folder, std::string_view name,
                                 std::string_view named_by);

}  // namespace tensorhaul::io
