#pragma once

#include <filesystem>
#include <string>

// Lets one run at a time replace a folder. The lock is a hidden folder whose one entry is named
// after the holder's work folder. Renaming a folder onto one that is not empty fails on every file
// system, so it holds between machines too, where flock may not. A run that is killed keeps it
// until its work folder is recovered.
namespace tensorhaul::io::work {

// Waits for the lock of `target`, and throws after a minute. Messages call the target `shown_name`.
void LockForPublishing(const std::filesystem::path& work, const std::filesystem::path& target,
                       const std::string& shown_name);

// Does nothing unless the run of this work folder holds a lock.
void UnlockPublishing(const std::filesystem::path& work);

}  // namespace tensorhaul::io::work
