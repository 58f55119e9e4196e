#pragma once

#include <unistd.h>

#include <filesystem>

#include "io/local/syscalls.h"
#include "io/output.h"

namespace tensorhaul::io {

// An output on a file system. It is built in a hidden, locked work folder that is removed on
// destruction.
class AtomicOutput final : public Output {
 public:
  AtomicOutput(const std::filesystem::path& target, Kind kind);
  // Joins the output that another process builds in `work_folder`.
  AtomicOutput(std::filesystem::path target, Kind kind, std::filesystem::path work_folder)
      : shown_(std::move(target)), kind_(kind), work_(std::move(work_folder)) {}
  AtomicOutput(const AtomicOutput&) = delete;
  AtomicOutput& operator=(const AtomicOutput&) = delete;
  ~AtomicOutput() override;

  // The path of the work folder.
  std::string token() const override { return work_.string(); }
  void RequireSpace(int64_t bytes) const override;
  std::unique_ptr<OutputFile> Create(std::string_view name) override;
  std::unique_ptr<OutputFile> Share(std::string_view name) override;
  void LeaveReceipt(int64_t rank, std::string_view text) override;
  std::optional<std::string> FindReceipt(int64_t rank) const override;
  std::vector<std::string> Entries() const override;
  void Publish(const ReplaceRules& rules) override;

  // Completes or undoes what killed runs left half done at `target`.
  static void Recover(const std::filesystem::path& target, Kind kind = Kind::kFolder);

 private:
  std::unique_ptr<OutputFile> Open(std::string_view name, bool is_shared);
  void PublishFile(const ReplaceRules& rules);
  void PublishFolder(const ReplaceRules& rules);

  std::filesystem::path shown_;
  std::filesystem::path target_;
  Kind kind_;
  std::filesystem::path work_;
  Descriptor lock_;
  pid_t process_ = getpid();  // A forked child must not discard its parent's work.
};

// Whether a folder's entry belongs to an AtomicOutput.
bool IsWorkFolderName(std::string_view name);

}  // namespace tensorhaul::io
