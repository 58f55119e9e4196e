#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/local/output_file.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {

// A file or folder under construction, which appears at its target whole or not at all.
// It is built in a hidden, locked work folder that is removed on destruction. The work folders of
// killed runs for the same target are recovered and removed on construction.
class AtomicOutput {
 public:
  enum class Kind { kFile, kFolder };

  // Creates missing parent folders. Whether the target may be replaced is the caller's decision.
  AtomicOutput(const std::filesystem::path& target, Kind kind);
  // Joins another process's AtomicOutput, to create some of its files. Publishing and cleaning up
  // are left to that process.
  AtomicOutput(std::filesystem::path target, Kind kind, std::filesystem::path work_folder)
      : shown_(std::move(target)), kind_(kind), work_(std::move(work_folder)) {}
  AtomicOutput(const AtomicOutput&) = delete;
  AtomicOutput& operator=(const AtomicOutput&) = delete;
  ~AtomicOutput();

  const std::filesystem::path& work_folder() const { return work_; }

  // Throws if the target's file system has fewer than `bytes` free.
  void RequireSpace(int64_t bytes) const;

  // A file of the folder, by its relative path; or, with no name, the one file.
  // Each must be finished before Publish.
  OutputFile Create(std::string_view name = {}) const;

  // The names in the new folder so far.
  std::vector<std::string> Entries() const;

  // Replaces the target. An existing folder keeps each entry that the new one lacks, also within
  // subfolders, unless `is_outdated` says that it is part of what is being replaced.
  void Publish(const std::function<bool(const std::string&)>& is_outdated = {});

  // Completes or undoes what killed runs left half done at `target`.
  static void Recover(const std::filesystem::path& target);

 private:
  std::filesystem::path shown_;
  std::filesystem::path target_;
  Kind kind_;
  std::filesystem::path work_;
  Descriptor lock_;
};

// Whether a folder's entry is the work folder of a AtomicOutput.
bool IsWorkFolderName(std::string_view name);

// Calls `read`, which opens files of `folder`, and again if a AtomicOutput may have replaced the
// folder meanwhile, so that they all belong to one output. Throws if the folder is half replaced.
void ReadOneVersion(const std::filesystem::path& folder, const std::function<void()>& read);

}  // namespace tensorhaul::io
