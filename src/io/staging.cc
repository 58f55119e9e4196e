// A work folder holds:
//   lock      held while its run lives
//   new       the output; after an exchange of folders, the old one
//   old       the old folder, where two renames stand in for an exchange
//   keep      the entries of the old folder that the new one takes over
//   outdated  for a folder that is refilled in place: the entries to remove first
//   filling   what `outdated` is renamed to once they are gone
// Settle reads this state, and finishes or undoes the work from any point.
#include "io/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <utility>
#include <vector>

#include "base/crc.h"
#include "base/fail.h"
#include "io/folder.h"
#include "io/source.h"

namespace tensorhaul::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWorkPrefix = ".tensorhaul-tmp-";

std::string WorkPrefix(const fs::path& target) {
  return fmt::format("{}{:08x}-", kWorkPrefix, Crc32(AsBytes(target.filename().string())));
}

// A link to a folder is followed. A link to a file is replaced, since it may lead into a cache.
fs::path Resolve(const fs::path& target) {
  if (target.empty()) Fail(ErrorKind::kInvalidArgument, "", "the output path is empty");
  std::error_code error;
  fs::path path = fs::absolute(target, error);
  if (!path.has_filename()) path = path.parent_path();
  if (!error) {
    path = IsFolder(path) ? fs::canonical(path, error)
                          : fs::weakly_canonical(path.parent_path(), error) / path.filename();
  }
  if (error) FailSystem(target.string(), "resolve the path", error.value());
  return path;
}

// A mount point cannot be renamed, and renaming the current folder would strand its users.
bool MustFillInPlace(const fs::path& folder) {
  struct statx status{};
  std::error_code ignored;
  return statx(AT_FDCWD, folder.c_str(), 0, STATX_TYPE, &status) == 0 && S_ISDIR(status.stx_mode) &&
         ((status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
          access(folder.parent_path().c_str(), W_OK) != 0 || fs::equivalent(folder, ".", ignored));
}

int TryRename(const fs::path& from, const fs::path& to, unsigned flags = 0) {
  return Uninterrupted([&] { return CurrentSystem().Rename(from.c_str(), to.c_str(), flags); });
}

void Rename(const fs::path& from, const fs::path& to) {
  if (TryRename(from, to) < 0) FailSystem(to.string(), "move the output into place", errno);
}

void MakeFolder(const fs::path& folder) {
  if (IsFolder(folder)) return;
  if (!Exists(folder.parent_path())) MakeFolder(folder.parent_path());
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
    if (IsFolder(folder / name)) SyncFolderTree(folder / name);
  }
  SyncFolder(folder);
}

void WriteNames(const fs::path& path, const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text.append(name).push_back('\0');
  const fs::path draft = path.string() + ".draft";
  OutputFile file(draft, path.string());
  file.WriteAt(0, AsBytes(text));
  file.Finish();
  Rename(draft, path);
  SyncFolder(path.parent_path());
}

std::vector<std::string> ReadNames(const fs::path& path) {
  std::vector<std::string> names;
  const std::string text = Exists(path) ? ReadSmallFile(path, int64_t{1} << 30) : "";
  for (size_t at = 0; at < text.size(); at += names.back().size() + 1) {
    names.emplace_back(&text[at]);
    PathInside({}, names.back(), path.string());
  }
  return names;
}

void Remove(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) FailSystem(path.string(), "remove", error.value());
}

bool IsRealFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

// Moves a file, or a folder's contents into the folder that may already be there.
void Merge(const fs::path& from, const fs::path& to) {
  if (!IsRealFolder(from) || !IsRealFolder(to)) {
    Rename(from, to);
    return;
  }
  for (const std::string& name : ListFolder(from)) Merge(from / name, to / name);
  SyncFolder(to);
}

// The old folder's entries, by their relative paths.
struct Fates {
  std::vector<std::string> keep;
  std::vector<std::string> outdated;

  void Decide(const fs::path& old_folder, const fs::path& new_folder, const fs::path& entry) {
    if (!Exists(new_folder / entry)) {
      keep.push_back(entry.string());
    } else if (!IsRealFolder(old_folder / entry)) {
      outdated.push_back(entry.string());
    } else if (IsRealFolder(new_folder / entry)) {
      for (const auto& name : ListFolder(old_folder / entry))
        Decide(old_folder, new_folder, entry / name);
    } else {
      Fail(ErrorKind::kExists, (old_folder / entry).string(),
           "this folder is in the way of a file");
    }
  }
};

void FillInPlace(const fs::path& work, const fs::path& target) {
  if (Exists(work / "outdated")) {
    for (const std::string& name : ReadNames(work / "outdated")) Remove(target / name);
    Rename(work / "outdated", work / "filling");
  }
  if (!Exists(work / "filling") || !Exists(work / "new")) return;
  // Weights come after the config that explains them, and what lists the weights comes last.
  std::vector<std::string> names = ListFolder(work / "new");
  std::ranges::stable_sort(names, {}, [](const std::string& name) {
    if (name.ends_with(".index.json") || name == ".metadata") return 2;
    return name.ends_with(".json") ? 0 : 1;
  });
  for (const std::string& name : names) Merge(work / "new" / name, target / name);
  SyncFolder(target);
}

void Settle(const fs::path& work, const fs::path& target) {
  FillInPlace(work, target);
  if (Exists(work / "old") && !Exists(target)) Rename(work / "old", target);
  const fs::path previous = work / (Exists(work / "old") ? "old" : "new");
  bool moved = false;
  for (const std::string& name : ReadNames(work / "keep")) {
    if (!Exists(previous / name) || Exists(target / name)) continue;
    Rename(previous / name, target / name);
    moved = true;
  }
  if (moved) SyncFolder(target);
  // First, so that a folder that is half removed is never moved back.
  if (Exists(work / "old")) Rename(work / "old", work / "discarded");
  Remove(work);
}

enum class Lock { kTaken, kBusy, kUnsupported };

Lock TryLock(const Descriptor& file) {
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? Lock::kBusy : Lock::kUnsupported;
  }
  struct stat status{};
  return fstat(file.get(), &status) == 0 && status.st_nlink > 0 ? Lock::kTaken : Lock::kBusy;
}

void RecoverIn(const fs::path& folder, const fs::path& target) {
  if (!IsFolder(folder) || access(folder.c_str(), R_OK | W_OK) != 0) return;
  const std::string prefix = WorkPrefix(target);
  for (const std::string& name : ListFolder(folder)) {
    // Only our own user's folders are trusted to say what should be moved.
    struct stat status{};
    if (!name.starts_with(prefix) || lstat((folder / name).c_str(), &status) != 0 ||
        !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
      continue;
    }
    const Descriptor lock = Descriptor::Open((folder / name / "lock").c_str(), O_RDWR | O_CREAT);
    if (lock.valid() && TryLock(lock) == Lock::kTaken) Settle(folder / name, target);
  }
}

void CopyPermissions(const fs::path& from, const fs::path& to) {
  struct stat status{};
  if (stat(from.c_str(), &status) == 0) chmod(to.c_str(), (status.st_mode & 07777) | S_IWUSR);
}

void Exchange(const fs::path& work, const fs::path& target, const std::vector<std::string>& keep) {
  if (!keep.empty()) WriteNames(work / "keep", keep);
  // Files that can be linked are never absent from the target; the rest follow in Settle.
  for (const std::string& name : keep) {
    std::error_code ignored;
    fs::create_hard_link(target / name, work / "new" / name, ignored);
  }
  if (!keep.empty()) SyncFolder(work / "new");
  if (TryRename(work / "new", target, RENAME_EXCHANGE) == 0) return;
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM) {
    FailSystem(target.string(), "replace the folder", errno);
  }
  Rename(target, work / "old");
  Rename(work / "new", target);
}

}  // namespace

bool IsWorkFolderName(std::string_view name) { return name.starts_with(kWorkPrefix); }

void Staging::Recover(const fs::path& target) {
  const fs::path resolved = Resolve(target);
  RecoverIn(resolved.parent_path(), resolved);
  RecoverIn(resolved, resolved);
}

Staging::Staging(const fs::path& target, Kind kind)
    : shown_(target), target_(Resolve(target)), kind_(kind) {
  Recover(target_);
  const fs::path home = MustFillInPlace(target_) ? target_ : target_.parent_path();
  std::random_device random;
  // Another run may take the folder for a dead one's before we have locked it.
  for (int attempt = 0;; ++attempt) {
    work_ = home / fmt::format("{}{:08x}{:08x}", WorkPrefix(target_), random(), random());
    MakeFolder(work_);
    lock_ = Descriptor::Open((work_ / "lock").c_str(), O_RDWR | O_CREAT);
    const int error = lock_.valid() ? EBUSY : errno;
    if (lock_.valid() && TryLock(lock_) != Lock::kBusy) return;
    rmdir(work_.c_str());
    if ((error != ENOENT && error != EBUSY) || attempt == 100) {
      FailSystem(shown_.string(), "create a temporary folder", error);
    }
  }
}

Staging::~Staging() {
  try {
    if (lock_.valid() && Exists(work_)) Settle(work_, target_);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The work folder stays, and the next run recovers it.
  }
}

void Staging::RequireSpace(int64_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(work_, error);
  // Root may use the reserved blocks, and some network file systems report no size at all.
  const uintmax_t free = geteuid() == 0 ? space.free : space.available;
  if (!error && space.capacity > 0 && std::cmp_less(free, bytes)) {
    throw Error(
        ErrorKind::kIo, shown_.string(),
        fmt::format("not enough disk space: {} bytes are needed and {} are free", bytes, free),
        ENOSPC);
  }
}

OutputFile Staging::Create(std::string_view name) const {
  if (kind_ == Kind::kFile) return {work_ / "new", shown_.string()};
  const fs::path path = work_ / "new" / name;
  MakeFolder(path.parent_path());
  return {path, (shown_ / name).string()};
}

std::vector<std::string> Staging::Entries() const { return ListFolder(work_ / "new"); }

void Staging::Publish(const std::function<bool(const std::string&)>& is_outdated) {
  const fs::path output = work_ / "new";
  if (kind_ == Kind::kFolder) SyncFolderTree(output);
  CopyPermissions(target_, output);
  if (kind_ == Kind::kFile || !Exists(target_)) {
    Rename(output, target_);
  } else {
    Fates fates;
    for (const std::string& name : ListFolder(target_)) {
      if (is_outdated && is_outdated(name)) {
        fates.outdated.push_back(name);
      } else if (name != work_.filename()) {
        fates.Decide(target_, output, name);
      }
    }
    if (work_.parent_path() == target_) {
      WriteNames(work_ / "outdated", fates.outdated);
    } else {
      Exchange(work_, target_, fates.keep);
    }
  }
  // The old output goes only once the new one is sure to be found after a crash.
  SyncFolder(work_.parent_path());
  Settle(work_, target_);
}

}  // namespace tensorhaul::io
