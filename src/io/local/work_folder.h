#pragma once

#include <filesystem>
#include <string>

#include "io/local/syscalls.h"
#include "io/local/work_names.h"
#include "io/output.h"

// The hidden folder in which an output is built, and whose contents say how far its publishing got:
//   lock      held while its run lives
//   new       the output; after an exchange of folders, the old one
//   old       the old folder, where two renames stand in for an exchange
//   replaced  the entries of `old` or `new` that may go; any other belongs in the target
//   outdated  for a folder that is refilled in place: the entries to remove first
//   filling   what `outdated` is renamed to once they are gone
//   receipt-N what rank N says of the files that it has finished
//   removed   a folder that is being deleted
// Every `target` here is absolute, and leads through no symbolic link.
namespace tensorhaul::io::work {

// Creates one beside or inside the target, and locks it. Messages call the target `shown_name`.
std::filesystem::path Create(const std::filesystem::path& target, const std::string& shown_name,
                             Descriptor& lock);

// Starts to replace the folder `target` with `new`, and FinishOrRollBack does the rest. May move
// `work`.
void ReplaceFolder(std::filesystem::path& work, const std::filesystem::path& target,
                   const EntryNames& outdated);

// Finishes or undoes the publishing from any point, then removes `work` and releases its lock.
// What cannot go where it belongs, because something else has come there meanwhile, is moved to a
// folder named TARGET.recovered-XXXXXXXX. If it throws, it may be called again.
void FinishOrRollBack(const std::filesystem::path& work, const std::filesystem::path& target,
                      Descriptor& lock);

// Moves the target into a work folder, and discards that.
void RemoveFolder(const std::filesystem::path& target);

// Finishes or rolls back the target's dead runs, and removes unpublished ones of its dead
// neighbours.
void Recover(const std::filesystem::path& target);
// The same for a file, which a dead run cannot have left half published. In a crowded folder it
// does nothing if this thread has just looked there, so that its cost does not grow with the
// folder.
void RecoverNowAndThen(const std::filesystem::path& target);

// These throw if a run, dead or alive, has moved the folder away, or has refilled it only in part.
void CheckNotMovedAway(const std::filesystem::path& target);
void CheckNotHalfFilled(const std::filesystem::path& target);

}  // namespace tensorhaul::io::work
