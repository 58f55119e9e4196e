#include "io/local/publish_lock.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "base/fail.h"
#include "io/local/folder_edits.h"
#include "io/local/work_folder.h"

namespace tensorhaul::io::work {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

fs::path LockBeside(const fs::path& target) {
  return target.parent_path() / (PrefixFor(target) + std::string(kPublishing));
}

// Calls `attempt` until it succeeds, while the run in the way may still let go. `work` is our own.
template <typename Attempt>
void WaitFor(const fs::path& work, const fs::path& target, const std::string& shown_name,
             const std::function<void()>& poll, const Attempt& attempt) {
  const auto start = std::chrono::steady_clock::now();
  for (auto pause = 1ms; !attempt(); pause = std::min(2 * pause, 100ms)) {
    if (poll) poll();
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 60s) {
      const fs::path beside = LockBeside(target);
      const fs::path lock =
          work != beside && IsPresent(beside) ? beside : target / kPublishingInside;
      Fail(ErrorKind::kExists, shown_name,
           "another run has held {} for a minute. If that was another user's and was killed, write "
           "here once as that user, or make that folder yours with chown -R",
           Quoted(lock.string()));
    }
    // Not sooner, since where flock holds only on one machine, a live run passes for a dead one.
    if (waited > 10s) Recover(target);
    std::this_thread::sleep_for(pause);
  }
}

// False if another run has that name.
bool TryTake(fs::path& work, const fs::path& lock, const std::string& shown_name) {
  const int error = TryRename(work, lock);
  if (error == 0) work = lock;
  // In a sticky folder such as /tmp, another user's lock gives EPERM.
  if (error == ENOTEMPTY || error == EEXIST || (error == EPERM && IsPresent(lock))) return false;
  // Some mounted buckets rename only files, and SMB renames no folder that holds an open file.
  const bool cannot_rename =
      IsUnsupportedRename(error) || error == EMFILE || error == EACCES || error == EBUSY;
  if (error != 0 && !cannot_rename) FailSystem(shown_name, "lock the folder", error);
  return true;
}

}  // namespace

void LockForPublishing(fs::path& work, const fs::path& target, const std::string& shown_name,
                       const std::function<void()>& poll) {
  const fs::path beside = LockBeside(target);
  const fs::path inside = target / kPublishingInside;
  if (work.parent_path() != target) {
    WaitFor(work, target, shown_name, poll, [&] { return TryTake(work, beside, shown_name); });
    WaitFor(work, target, shown_name, poll, [&] { return !IsPresent(inside); });
    return;
  }
  WaitFor(work, target, shown_name, poll, [&] {
    if (IsPresent(beside) || !TryTake(work, inside, shown_name)) return false;
    if (!IsPresent(beside)) return true;
    work = UnlockPublishing(work);
    return false;
  });
}

void MoveIntoTarget(fs::path& work, const fs::path& target) {
  const std::string name = target.string();
  WaitFor(work, target, name, {}, [&] { return TryTake(work, target / kPublishingInside, name); });
  if (work.parent_path() != target) FailSystem(name, "move into place", EBUSY);
}

fs::path UnlockPublishing(const fs::path& work) {
  std::string name = work.filename().string();
  if (!name.ends_with(kPublishing)) return work;
  const fs::path home = work.parent_path();
  name = name == kPublishingInside ? PrefixFor(home)
                                   : name.substr(0, name.size() - kPublishing.size());
  const fs::path unlocked = home / (name + UniqueEnding());
  return std::rename(work.c_str(), unlocked.c_str()) == 0 ? unlocked : work;
}

}  // namespace tensorhaul::io::work
