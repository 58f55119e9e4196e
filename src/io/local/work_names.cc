#include "io/local/work_names.h"

#include <dirent.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <fstream>
#include <memory>
#include <random>

#include "base/crc.h"
#include "base/fail.h"
#include "io/source.h"

namespace tensorhaul::io::work {
namespace {

namespace fs = std::filesystem;

// On these file systems a folder has two links, and one more for each subfolder.
bool HasNoSubfolder(const fs::path& folder) {
  struct stat status{};
  struct statfs system{};
  return stat(folder.c_str(), &status) == 0 && status.st_nlink == 2 &&
         statfs(folder.c_str(), &system) == 0 &&
         (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
          system.f_type == TMPFS_MAGIC);
}

template <typename Visit>
void ForEachEntry(const fs::path& folder, const Visit& visit) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(folder.c_str()), closedir);
  if (stream == nullptr) return;
  while (const dirent* entry = readdir(stream.get())) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") visit(name);
  }
}

}  // namespace

std::string PrefixFor(const fs::path& target) {
  return fmt::format("{}{:08x}-", kPrefix, Crc32(AsBytes(target.filename().string())));
}

std::string MachineMark() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("-{:08x}", boot.empty() ? std::random_device()() : Crc32(AsBytes(boot)));
}

std::string UniqueEnding() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{}", random(), random(), MachineMark());
}

std::vector<std::string> EntriesOf(const fs::path& folder) {
  std::vector<std::string> names;
  ForEachEntry(folder, [&](std::string_view name) { names.emplace_back(name); });
  return names;
}

std::vector<std::string> FindWorkFolders(const fs::path& folder, std::string_view prefix,
                                         int64_t* entries_seen) {
  std::vector<std::string> names;
  if (HasNoSubfolder(folder)) return names;
  ForEachEntry(folder, [&](std::string_view name) {
    if (entries_seen != nullptr) ++*entries_seen;
    if (name.starts_with(prefix)) names.emplace_back(name);
  });
  return names;
}

}  // namespace tensorhaul::io::work
