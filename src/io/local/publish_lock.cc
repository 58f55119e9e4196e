#include "io/local/publish_lock.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/fail.h"
#include "io/local/folder.h"
#include "io/local/folder_edits.h"
#include "io/local/work_folder.h"

namespace tensorhaul::io::work {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A mount point may have another name and parent for each writer, so its lock lies inside it.
std::string InnerLockName() { return fmt::format("{}lock", kPrefix); }

std::string OuterLockName(const fs::path& work) {
  return work.filename().string().substr(0, PrefixFor({}).size() - 1) + ".lock";
}

fs::path LockPath(const fs::path& work, const fs::path& target) {
  const fs::path parent = target.parent_path();
  const bool inside =
      IsFolder(target) && (IsMountPoint(target) || access(parent.c_str(), W_OK) != 0);
  return inside ? target / InnerLockName() : parent / OuterLockName(work);
}

// Frees the lock if its holder has died, or if someone has removed the holder's work folder.
void FreeIfAbandoned(const fs::path& lock, const fs::path& target, bool has_waited_long) {
  for (const std::string& holder : EntriesOf(lock)) {
    // A work folder may move into the target, but never out of it.
    if (!IsPresent(target.parent_path() / holder) && !IsPresent(target / holder)) {
      rmdir((lock / holder).c_str());
    } else if (has_waited_long || holder.ends_with(MachineMark())) {
      // Where flock holds only on one machine, a live run elsewhere would pass for a dead one.
      Recover(target);
    }
  }
}

}  // namespace

void LockForPublishing(const fs::path& work, const fs::path& target,
                       const std::string& shown_name) {
  const fs::path lock = LockPath(work, target);
  const fs::path ticket = work / "ticket";
  MakeFolder(ticket);
  MakeFolder(ticket / work.filename());
  const auto start = std::chrono::steady_clock::now();
  for (auto pause = 1ms;; pause = std::min(2 * pause, 100ms)) {
    const int error = TryRename(ticket, lock);
    if (error == 0) return;
    // In a sticky folder such as /tmp, another user's lock gives EPERM.
    if (error != ENOTEMPTY && error != EEXIST && (error != EPERM || !IsPresent(lock))) {
      FailSystem(shown_name, "lock the folder", error);
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 60s) {
      Fail(ErrorKind::kExists, shown_name,
           "another run has been replacing this folder for a minute; if none is alive, remove {}",
           Quoted(lock.string()));
    }
    FreeIfAbandoned(lock, target, waited > 20s);
    std::this_thread::sleep_for(pause);
  }
}

void UnlockPublishing(const fs::path& work) {
  const fs::path home = work.parent_path();
  const std::string outer = OuterLockName(work);
  for (const fs::path& lock : {home / outer, home.parent_path() / outer, home / InnerLockName()}) {
    // The second call fails if the next run has the lock by then.
    if (rmdir((lock / work.filename()).c_str()) == 0) rmdir(lock.c_str());
  }
}

}  // namespace tensorhaul::io::work
