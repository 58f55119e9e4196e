#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

// A work folder's name is the prefix for its target, a random part, and the mark of its machine.
namespace tensorhaul::io::work {

// Every such prefix begins with this.
inline constexpr std::string_view kPrefix = ".tensorhaul-tmp-";
// It takes the place of the ending while a run replaces its target.
inline constexpr std::string_view kPublishing = "publishing";
// Inside its target, that folder is named without the target, since each run may see a mount point
// under another name.
inline constexpr std::string_view kPublishingInside = ".tensorhaul-tmp-publishing";

// All have one length, and end in a hyphen.
std::string PrefixFor(const std::filesystem::path& target);
std::string MachineMark();
// What follows the prefix: the random part and the mark.
std::string UniqueEnding();

// Unlike ListFolder, these give what they can, since other runs may be removing the folder.
std::vector<std::string> EntriesOf(const std::filesystem::path& folder);
// The names of the work folders in `folder` that begin with `prefix`. `entries_seen` is increased
// by the number of entries that had to be looked at.
std::vector<std::string> FindWorkFolders(const std::filesystem::path& folder,
                                         std::string_view prefix, int64_t* entries_seen = nullptr);

}  // namespace tensorhaul::io::work
