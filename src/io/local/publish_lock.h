#pragma once

#include <filesystem>
#include <functional>
#include <string>

// Lets one run at a time replace a folder. A run takes the lock by renaming its work folder to a
// name that all runs agree on. Renaming a folder onto one that is not empty fails on every file
// system, so this holds between machines too, where flock may not. A run that is killed keeps the
// lock until its work folder is recovered.
//
// There is one such name beside the target and one inside it. The one beside it has priority.
namespace tensorhaul::io::work {

// Waits for the lock of `target`, and throws after a minute. Messages call the target `shown_name`.
// It goes on without the lock on a file system that cannot rename the work folder. `poll`,
// if set, is called while it waits.
void LockForPublishing(std::filesystem::path& work, const std::filesystem::path& target,
                       const std::string& shown_name, const std::function<void()>& poll);

// Moves a work folder from beside the target into it, and keeps the lock.
void MoveIntoTarget(std::filesystem::path& work, const std::filesystem::path& target);

// Releases the lock if this work folder is it. Returns where the folder is then.
std::filesystem::path UnlockPublishing(const std::filesystem::path& work);

}  // namespace tensorhaul::io::work
