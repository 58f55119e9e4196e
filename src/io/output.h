#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace tensorhaul::io {

// A new file, written at offsets by any number of threads at once.
class OutputFile {
 public:
  virtual ~OutputFile() = default;

  // Sets the space aside where the store can, so that a full disk shows early.
  virtual void Reserve(int64_t size) = 0;
  // A hint, before any write, that the file will not be read soon, so that it need not be cached.
  virtual void BypassCache() {}
  // Whether it keeps bytes in memory until those around them are there too. Its size must then be
  // reserved first, and each byte written once, and soon after its neighbours.
  virtual bool is_streamed() const { return false; }
  virtual void WriteAt(int64_t offset, std::span<const std::byte> bytes) = 0;
  // Reads bytes that have been written, on one thread at a time. Only a local file can.
  virtual void ReadBack(int64_t /*offset*/, std::span<std::byte> /*out*/) {
    throw std::logic_error("this store cannot read a file before it is published");
  }
  // Makes the contents durable, and closes the file.
  virtual void Finish() = 0;
};

using EntryNames = std::unordered_set<std::string>;

// What an output may do to whatever is at its target.
struct ReplaceRules {
  // If false, a file that has come to the target is an error.
  bool replaces_file = true;
  // Looks at the target, and throws if it may not be replaced. For a folder it returns the entries
  // that are part of what is being replaced, and no other writer publishes there meanwhile.
  std::function<EntryNames()> check{};
  // Called now and then while another writer is waited for. It may throw to give up.
  std::function<void()> poll{};
  // For a store that cannot exchange folders: the file by which readers find the checkpoint, and
  // whether they then read only what that names.
  std::string last_file{};
  bool last_file_is_all_that_counts = false;
};

// A file or folder under construction, which appears at its target whole or not at all. Destroying
// it discards what was not published.
class Output {
 public:
  enum class Kind { kFile, kFolder };

  virtual ~Output() = default;

  // What another process passes to Store::Join. It holds no zero byte.
  virtual std::string token() const = 0;

  // Throws if the store is known to have fewer than `bytes` free.
  virtual void RequireSpace(int64_t bytes) const = 0;

  // A file of the folder, by its relative path; or, with an empty name, the one file. Each must be
  // finished before Publish.
  virtual std::unique_ptr<OutputFile> Create(std::string_view name) = 0;

  // Opens a file that other processes fill too, each in ranges of its own, and creates it if it is
  // not there yet. Only for a target whose store AllowsSharedFiles.
  virtual std::unique_ptr<OutputFile> Share(std::string_view name) = 0;

  // A process that has joined leaves a receipt once its files are finished. Receipts appear whole,
  // and are not published.
  virtual void LeaveReceipt(int64_t rank, std::string_view text) = 0;
  virtual std::optional<std::string> FindReceipt(int64_t rank) const = 0;

  // The names in the new folder so far.
  virtual std::vector<std::string> Entries() const = 0;

  // Replaces the target. An existing folder keeps each entry that the new one lacks, also within
  // subfolders, unless the rules name it. Of several writers, each publishes whole and in turn.
  virtual void Publish(const ReplaceRules& rules) = 0;
};

}  // namespace tensorhaul::io
