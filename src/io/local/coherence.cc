#include "io/local/coherence.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace tensorhaul::io {

bool IsCoherent(const std::filesystem::path& path) {
  constexpr uint32_t kZfs = 0x2FC12FC1;
  constexpr uint32_t kCeph = 0x00C36400;
  constexpr uint32_t kGpfs = 0x47504653;
  constexpr uint32_t kLustre = 0x0BD00BD0;
  // Those of one machine have one page cache. The last three lock byte ranges across machines.
  constexpr auto kCoherent =
      std::to_array<uint32_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                               OVERLAYFS_SUPER_MAGIC, kZfs, kCeph, kGpfs, kLustre});
  const char* setting = std::getenv("TENSORHAUL_SHARED_FILES");
  if (setting != nullptr && std::string_view(setting) == "0") return false;
  std::error_code ignored;
  struct statfs status{};
  for (auto at = std::filesystem::absolute(path, ignored); statfs(at.c_str(), &status) != 0;
       at = at.parent_path()) {
    if (!at.has_relative_path()) return false;
  }
  return std::ranges::count(kCoherent, static_cast<uint32_t>(status.f_type)) > 0;
}

}  // namespace tensorhaul::io
