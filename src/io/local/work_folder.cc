#include "io/local/work_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <map>
#include <set>
#include <vector>

#include "base/crc.h"
#include "base/fail.h"
#include "io/local/file_source.h"
#include "io/local/folder.h"
#include "io/local/folder_edits.h"
#include "io/local/local_file.h"
#include "io/local/publish_lock.h"
#include "io/store.h"

namespace tensorhaul::io::work {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

fs::path AsideFolder(const fs::path& work, const fs::path& target) {
  constexpr size_t kLongest = 200;
  // The lock file's age tells this run from others, and stays the same if recovery is repeated.
  std::error_code ignored;
  const auto made = fs::last_write_time(work / "lock", ignored).time_since_epoch().count();
  return work.parent_path() / fmt::format("{}.recovered-{:08x}",
                                          target.filename().string().substr(0, kLongest),
                                          Crc32(AsBytes(std::to_string(made))));
}

// A mount point cannot be renamed, and renaming the current folder would strand its users.
bool MustFillInPlace(const fs::path& folder) {
  std::error_code ignored;
  return IsFolder(folder) &&
         (IsMountPoint(folder) || access(folder.parent_path().c_str(), W_OK) != 0 ||
          fs::equivalent(folder, ".", ignored));
}

// Moving a folder rewrites its "..", which takes the right to write in it.
bool CanChangeParent(const fs::path& path) {
  return !IsMountPoint(path) && (!IsRealFolder(path) || access(path.c_str(), W_OK) == 0);
}

void WriteNames(const fs::path& path, const Names& names) {
  std::string text;
  for (const std::string& name : names) text.append(name).push_back('\0');
  const fs::path draft = path.string() + ".draft";
  LocalFile file(draft, path.string());
  file.WriteAt(0, AsBytes(text));
  file.Finish();
  Rename(draft, path);
  SyncFolder(path.parent_path());
}

Names ReadNames(const fs::path& path) {
  Names names;
  const std::string text = OpenFile(path)->ReadAll(int64_t{1} << 30);
  for (size_t at = 0; at < text.size(); at += names.back().size() + 1) {
    names.emplace_back(&text[at]);
    CheckStaysInside(names.back(), path.string());
  }
  return names;
}

void ListTree(const fs::path& root, const fs::path& entry, Names& names) {
  for (const std::string& name : ListFolder(root / entry)) {
    names.push_back((entry / name).string());
    if (IsRealFolder(root / entry / name)) ListTree(root, entry / name, names);
  }
}

// The old folder's entries, by their relative paths.
struct EntryPlan {
  Names keep;
  Names outdated;

  void Decide(const fs::path& old_folder, const fs::path& new_folder, const fs::path& entry) {
    if (!IsPresent(new_folder / entry)) {
      keep.push_back(entry.string());
    } else if (!IsRealFolder(old_folder / entry)) {
      outdated.push_back(entry.string());
    } else if (IsMountPoint(old_folder / entry)) {
      Fail(ErrorKind::kExists, (old_folder / entry).string(),
           "this mount point is in the way of the output's own entry");
    } else if (IsRealFolder(new_folder / entry)) {
      for (const auto& name : ListFolder(old_folder / entry))
        Decide(old_folder, new_folder, entry / name);
    } else {
      Fail(ErrorKind::kExists, (old_folder / entry).string(),
           "this folder is in the way of a file");
    }
  }
};

// False, with nothing changed, if the folder cannot be renamed, as those of a container's image.
bool Exchange(const fs::path& work, const fs::path& target, const EntryPlan& entries) {
  const fs::path output = work / "new";
  Names replaced = entries.outdated;
  ListTree(output, {}, replaced);
  WriteNames(work / "replaced", replaced);
  // Files that can be linked are never absent from the target; the rest follow in FinishOrRollBack.
  for (const std::string& name : entries.keep) {
    const bool linked = link((target / name).c_str(), (output / name).c_str()) == 0;
    // FinishOrRollBack must be able to tell a link from a rival.
    if (linked && !AreOneFile(target / name, output / name)) Remove(output / name);
  }
  if (!entries.keep.empty()) SyncFolder(output);
  int error = TryRename(output, target, RENAME_EXCHANGE);
  if (IsUnsupportedRename(error)) {
    error = TryRename(target, work / "old");
    if (error == 0) Rename(output, target);
  }
  if (error == 0) return true;
  if (error != EXDEV && error != EBUSY) FailSystem(target.string(), "replace the folder", error);
  for (const std::string& name : entries.keep) Remove(output / name);
  Remove(work / "replaced");
  return false;
}

// Moves out of the `previous` folder all that was not replaced, also what came there while the
// folders were being exchanged.
struct MoveSurvivors {
  fs::path previous;
  fs::path target;
  fs::path aside;
  std::set<std::string> replaced;
  std::set<fs::path> changed{};

  void Visit(const fs::path& folder) {
    for (const std::string& name : ListFolder(previous / folder)) {
      const fs::path entry = folder / name;
      if (replaced.contains(entry.string())) {
        if (IsRealFolder(previous / entry)) Visit(entry);
      } else if (!AreOneFile(previous / entry, target / entry)) {
        const bool fits = IsRealFolder(target / folder) && !IsPresent(target / entry);
        const fs::path place = (fits ? target : aside) / entry;
        MakeFolder(place.parent_path());
        Rename(previous / entry, place);
        changed.insert(place.parent_path());
        if (!fits) changed.insert(aside.parent_path());
      }
    }
  }
};

void FinishExchange(const fs::path& work, const fs::path& target) {
  const bool has_old = IsPresent(work / "old");
  if (has_old && IsPresent(work / "new")) {
    Remove(work / "replaced");
    // This takes the place of an empty folder, such as a restarted job makes.
    const int error = TryRename(work / "old", target);
    if (error == ENOTEMPTY || error == EEXIST || error == ENOTDIR) {
      Rename(work / "old", AsideFolder(work, target));
    } else if (error != 0) {
      FailSystem(target.string(), "move back into place", error);
    }
    SyncFolder(work.parent_path());
  }
  if (!IsPresent(work / "replaced")) return;
  const Names replaced = ReadNames(work / "replaced");
  MoveSurvivors survivors{work / (has_old ? "old" : "new"),
                          target,
                          AsideFolder(work, target),
                          {replaced.begin(), replaced.end()}};
  if (IsPresent(survivors.previous)) survivors.Visit({});
  for (const fs::path& folder : survivors.changed) SyncFolder(folder);
  // The old output goes only once the new one is sure to be found after a crash.
  SyncFolder(work.parent_path());
  Remove(work / "replaced");
}

// Weights come after the config that explains them, and what lists the weights comes last.
Names InOrderOfArrival(Names names) {
  std::ranges::stable_sort(names, {}, [](const std::string& name) {
    if (name.ends_with(".index.json") || name == ".metadata") return 2;
    return name.ends_with(".json") ? 0 : 1;
  });
  return names;
}

void FillInPlace(const fs::path& work, const fs::path& target) {
  if (!IsPresent(work / "new")) return;
  if (IsPresent(work / "outdated")) {
    Names names = InOrderOfArrival(ReadNames(work / "outdated"));
    std::ranges::reverse(names);
    for (const std::string& name : names) Remove(target / name);
    SyncFolder(target);
    Rename(work / "outdated", work / "filling");
    // Else a crash could bring the list back, and it would remove the new files.
    SyncFolder(work);
  }
  if (!IsPresent(work / "filling")) return;
  for (const std::string& name : InOrderOfArrival(ListFolder(work / "new"))) {
    Merge(work / "new" / name, target / name);
  }
  SyncFolder(target);
}

// A dead run's refilling is given up if it would destroy a file that was written after it.
void YieldToLaterFiles(const fs::path& work, const fs::path& target) {
  const bool removing = IsPresent(work / "outdated");
  const fs::path list = work / (removing ? "outdated" : "filling");
  if (!IsPresent(list) || !IsPresent(work / "new")) return;
  Names doomed = removing ? ReadNames(list) : Names();
  ListTree(work / "new", {}, doomed);
  std::error_code ignored;
  const auto listed = fs::last_write_time(list, ignored);
  const auto is_later = [&](const std::string& name) {
    return IsFile(target / name) && fs::last_write_time(target / name, ignored) > listed;
  };
  if (std::ranges::none_of(doomed, is_later)) return;
  Rename(work / "new", AsideFolder(work, target));
  SyncFolder(target);
}

// What cannot be removed now is no reason to fail, and a later run tries again.
void Discard(const fs::path& finished, Descriptor& lock) {
  const fs::path work = UnlockPublishing(finished);
  std::error_code ignored;
  for (const std::string& name : EntriesOf(work)) {
    if (name != "lock") fs::remove_all(work / name, ignored);
  }
  fs::remove(work / "lock", ignored);
  // NFS and FUSE keep an open file under another name, until shortly after it is closed.
  lock = Descriptor();
  for (int wait = 100; wait < 100'000 && rmdir(work.c_str()) != 0 && errno != ENOENT; wait *= 2) {
    usleep(wait);
  }
}

enum class Lock { kTaken, kBusy, kUnsupported };

Lock TryLock(const Descriptor& file, const fs::path& path) {
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? Lock::kBusy : Lock::kUnsupported;
  }
  // Its last holder may have removed it.
  struct stat held{};
  struct stat named{};
  const bool same = fstat(file.get(), &held) == 0 && lstat(path.c_str(), &named) == 0 &&
                    held.st_ino == named.st_ino;
  return same ? Lock::kTaken : Lock::kBusy;
}

bool IsPublishing(const fs::path& work) {
  return std::ranges::any_of(std::array{"old", "replaced", "outdated", "filling"},
                             [&](const char* name) { return IsPresent(work / name); });
}

// Whether the work folder `name` in `folder` has this target.
bool IsFor(const fs::path& target, const fs::path& folder, const std::string& name) {
  return name.starts_with(PrefixFor(target)) || (folder == target && name == kPublishingInside);
}

// Returns the number of the folder's entries that it looked at.
int64_t RecoverIn(const fs::path& folder, const fs::path& target) {
  if (access(folder.c_str(), W_OK) != 0) return 0;
  int64_t entries = 0;
  std::string machine;
  for (const std::string& name : FindWorkFolders(folder, kPrefix, &entries)) {
    if (machine.empty()) machine = MachineMark();
    const fs::path work = folder / name;
    const bool same_target = IsFor(target, folder, name);
    // On some clusters a lock holds only on its own machine, where the neighbour may be alive.
    if (!same_target && !name.ends_with(machine)) continue;
    // Only our own user's folders are trusted to say what should be moved.
    struct stat status{};
    if (lstat(work.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != geteuid()) {
      continue;
    }
    const fs::path path = work / "lock";
    Descriptor lock = Descriptor::Open(path.c_str(), same_target ? O_RDWR | O_CREAT : O_RDWR);
    if (!lock.valid() || TryLock(lock, path) != Lock::kTaken) continue;
    if (same_target) {
      YieldToLaterFiles(work, target);
      FinishOrRollBack(work, target, lock);
    } else if (!IsPublishing(work)) {
      Discard(work, lock);
    }
  }
  return entries;
}

}  // namespace

fs::path Create(const fs::path& target, const std::string& shown_name, Descriptor& lock) {
  const fs::path home = MustFillInPlace(target) ? target : target.parent_path();
  // Another run may take the folder for a dead one's before we have locked it.
  for (int attempt = 0;; ++attempt) {
    fs::path work = home / (PrefixFor(target) + UniqueEnding());
    try {
      MakeFolder(work);
    } catch (const Error& error) {
      FailSystem(shown_name, "write in " + Quoted(home.string()), error.system_error());
    }
    const fs::path path = work / "lock";
    Descriptor file = Descriptor::Open(path.c_str(), O_RDWR | O_CREAT);
    const int error = file.valid() ? EBUSY : errno;
    if (file.valid() && TryLock(file, path) != Lock::kBusy) {
      lock = std::move(file);
      return work;
    }
    rmdir(work.c_str());
    if ((error != ENOENT && error != EBUSY) || attempt == 100) {
      FailSystem(shown_name, "create a temporary folder", error);
    }
  }
}

void ReplaceFolder(fs::path& work, const fs::path& target, const EntryNames& outdated) {
  EntryPlan entries;
  for (const std::string& name : ListFolder(target)) {
    if (outdated.contains(name)) {
      entries.outdated.push_back(name);
    } else if (name != work.filename() && name != kPublishingInside) {
      entries.Decide(target, work / "new", name);
    }
  }
  if (work.parent_path() != target) {
    const auto can_follow = [&](const std::string& name) { return CanChangeParent(target / name); };
    if (std::ranges::all_of(entries.keep, can_follow) && Exchange(work, target, entries)) return;
    MoveIntoTarget(work, target);
  }
  SyncFolder(target);
  WriteNames(work / "outdated", entries.outdated);
}

void FinishOrRollBack(const fs::path& work, const fs::path& target, Descriptor& lock) {
  FillInPlace(work, target);
  FinishExchange(work, target);
  Discard(work, lock);
}

void RemoveFolder(const fs::path& target) {
  Descriptor lock;
  const fs::path work = Create(target, target.string(), lock);
  const int error = TryRename(target, work / "removed");
  // Its files go only once it cannot come back after a crash.
  if (error == 0) SyncFolder(target.parent_path());
  Discard(work, lock);
  if (error != 0) FailSystem(target.string(), "remove", error);
}

void Recover(const fs::path& target) {
  RecoverIn(target.parent_path(), target);
  RecoverIn(target, target);
}

void RecoverNowAndThen(const fs::path& target) {
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kCrowded = 64;
  // Looking takes at most one part in this many of the time.
  constexpr int kPause = 50;
  thread_local std::map<fs::path, Clock::time_point> paused_until;
  const Clock::time_point start = Clock::now();
  std::erase_if(paused_until, [&](const auto& entry) { return entry.second <= start; });
  const fs::path folder = target.parent_path();
  if (paused_until.contains(folder) || RecoverIn(folder, target) < kCrowded) return;
  paused_until[folder] = start + (kPause * (Clock::now() - start));
}

void CheckNotMovedAway(const fs::path& target) {
  for (const std::string& name : FindWorkFolders(target.parent_path(), PrefixFor(target))) {
    const fs::path work = target.parent_path() / name;
    if (!IsPresent(work / "old") || !IsPresent(work / "new")) continue;
    Fail(ErrorKind::kCorrupt, target.string(),
         "a run is replacing this folder, or was killed at it. The checkpoint is whole in {}: move "
         "it back, or the next convert or save to this path will",
         Quoted((work / "old").string()));
  }
}

void CheckNotHalfFilled(const fs::path& target) {
  for (const std::string& name : FindWorkFolders(target, kPrefix)) {
    const fs::path work = target / name;
    if (!IsFor(target, target, name)) continue;
    if (!Exists(work / "outdated") && !Exists(work / "filling")) continue;
    const auto is_left = [&](const std::string& entry) { return IsFile(work / "new" / entry); };
    if (std::ranges::none_of(EntriesOf(work / "new"), is_left)) continue;
    Fail(ErrorKind::kCorrupt, target.string(),
         "a run is replacing this folder, or was killed at it. The new files that are not here yet "
         "are in {}; any convert or save to this path moves them in first",
         Quoted((work / "new").string()));
  }
}

}  // namespace tensorhaul::io::work
