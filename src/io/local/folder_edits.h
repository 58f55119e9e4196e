#pragma once

#include <cerrno>
#include <filesystem>

// The steps from which AtomicOutput publishes. Unlike those of folder.h, the questions here throw
// when they cannot be answered, since files are removed on the strength of their answers.
namespace tensorhaul::io {

// These do not follow symbolic links.
bool IsPresent(const std::filesystem::path& path);
bool IsRealFolder(const std::filesystem::path& path);
bool AreOneFile(const std::filesystem::path& a, const std::filesystem::path& b);
bool IsMountPoint(const std::filesystem::path& path);

// Returns 0 or the errno. `flags` are those of renameat2.
int TryRename(const std::filesystem::path& from, const std::filesystem::path& to,
              unsigned flags = 0);
// Whether that errno says that the file system lacks the flag.
inline bool IsUnsupportedRename(int error) {
  return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP || error == EPERM;
}
void Rename(const std::filesystem::path& from, const std::filesystem::path& to);
// For a file. False, with nothing changed, if something is at `to`.
bool RenameUnlessTaken(const std::filesystem::path& from, const std::filesystem::path& to);

// Moves a file, or a folder's contents into the folder that may already be there.
void Merge(const std::filesystem::path& from, const std::filesystem::path& to);

// Removes a file, or a folder with its contents, if it is there.
void Remove(const std::filesystem::path& path);

// Creates missing parents too, and syncs them.
void MakeFolder(const std::filesystem::path& folder);

void SyncFolder(const std::filesystem::path& folder);
void SyncFolderTree(const std::filesystem::path& folder);

// Copies the mode, the group and the owner, as far as this process may.
void CopyPermissions(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace tensorhaul::io
