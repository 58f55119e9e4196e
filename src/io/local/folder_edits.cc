#include "io/local/folder_edits.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <optional>
#include <tuple>

#include "base/fail.h"
#include "io/local/folder.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {
namespace {

namespace fs = std::filesystem;

std::optional<struct stat> StatusOf(const fs::path& path) {
  struct stat status{};
  if (Uninterrupted([&] { return lstat(path.c_str(), &status); }) == 0) return status;
  if (errno != ENOENT && errno != ENOTDIR) FailSystem(path.string(), "examine", errno);
  return std::nullopt;
}

}  // namespace

bool IsPresent(const fs::path& path) { return StatusOf(path).has_value(); }

bool IsRealFolder(const fs::path& path) {
  const auto status = StatusOf(path);
  return status && S_ISDIR(status->st_mode);
}

bool AreOneFile(const fs::path& a, const fs::path& b) {
  const auto first = StatusOf(a);
  const auto second = StatusOf(b);
  return first && second && first->st_dev == second->st_dev && first->st_ino == second->st_ino;
}

bool IsMountPoint(const fs::path& path) {
  if (IsRealFolder(path)) {
    // Every kernel refuses a rename between mounts before it looks for the file, which is absent.
    constexpr const char* kAbsent = ".tensorhaul-absent";
    return rename((path / kAbsent).c_str(), (path.parent_path() / kAbsent).c_str()) != 0 &&
           errno == EXDEV;
  }
  constexpr uint64_t kMountRoot = 0x2000;  // STATX_ATTR_MOUNT_ROOT, which older headers lack.
  struct statx status{};
  return statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, STATX_TYPE, &status) == 0 &&
         (status.stx_attributes & kMountRoot) != 0;
}

int TryRename(const fs::path& from, const fs::path& to, unsigned flags) {
  const auto rename = [&] { return CurrentSystem().Rename(from.c_str(), to.c_str(), flags); };
  return Uninterrupted(rename) == 0 ? 0 : errno;
}

void Rename(const fs::path& from, const fs::path& to) {
  if (const int error = TryRename(from, to)) FailSystem(to.string(), "move into place", error);
}

bool RenameUnlessTaken(const fs::path& from, const fs::path& to) {
  int error = TryRename(from, to, RENAME_NOREPLACE);
  if (IsUnsupportedRename(error)) {
    // NFS lacks that flag, but a link does not replace either. Some FUSE mounts lack both.
    error = link(from.c_str(), to.c_str()) == 0 ? 0 : errno;
    if (error != 0 && error != EEXIST) error = TryRename(from, to);
  }
  if (error != 0 && error != EEXIST) FailSystem(to.string(), "move into place", error);
  return error == 0;
}

void Merge(const fs::path& from, const fs::path& to) {
  if (!IsRealFolder(from) || !IsRealFolder(to)) {
    Rename(from, to);
    return;
  }
  for (const std::string& name : ListFolder(from)) Merge(from / name, to / name);
  SyncFolder(to);
}

void Remove(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) FailSystem(path.string(), "remove", error.value());
}

void MakeFolder(const fs::path& folder) {
  if (IsFolder(folder)) return;
  if (const fs::path parent = folder.parent_path(); !Exists(parent)) {
    MakeFolder(parent);
    SyncFolder(parent.parent_path());
  }
  if (Uninterrupted([&] { return CurrentSystem().Mkdir(folder.c_str()); }) < 0) {
    const int error = errno;
    if (!IsFolder(folder)) FailSystem(folder.string(), "create the folder", error);
  }
}

void SyncFolder(const fs::path& folder) {
  const Descriptor handle = Descriptor::Open(folder.c_str(), O_RDONLY | O_DIRECTORY);
  const bool synced =
      handle.valid() && Uninterrupted([&] { return CurrentSystem().Fsync(handle.get()); }) == 0;
  // Some file systems cannot sync a folder, and a folder may be writable but not readable.
  if (!synced && errno != EINVAL && errno != EACCES) FailSystem(folder.string(), "sync", errno);
}

void SyncFolderTree(const fs::path& folder) {
  for (const std::string& name : ListFolder(folder)) {
    if (IsRealFolder(folder / name)) SyncFolderTree(folder / name);
  }
  SyncFolder(folder);
}

void CopyPermissions(const fs::path& from, const fs::path& to) {
  struct stat status{};
  if (stat(from.c_str(), &status) != 0) return;
  std::ignore = chown(to.c_str(), static_cast<uid_t>(-1), status.st_gid);
  chmod(to.c_str(), (status.st_mode & 07777) | S_IWUSR);
  std::ignore = chown(to.c_str(), status.st_uid, static_cast<gid_t>(-1));
}

}  // namespace tensorhaul::io
