#pragma once

#include <map>
#include <string>

#include "io/output.h"
#include "io/remote/s3/bucket_store.h"
#include "io/remote/s3/folder_lock.h"
#include "io/remote/s3/upload.h"

namespace tensorhaul::io {

// Makes an output's finished uploads show. Each write is on the condition that its key is as it was
// seen. Where that is not enough to keep two writers' files apart, the folder is locked too.
class Publication {
 public:
  // `uploads` are by their names in the output. Those that are completed lose their IDs.
  Publication(const BucketStore& store, std::string key, std::string output,
              std::map<std::string, Upload>& uploads)
      : store_(store),
        bucket_(*store.bucket()),
        key_(std::move(key)),
        output_(std::move(output)),
        uploads_(uploads),
        lock_(store, store.PrefixOf(key_), output_) {}

  void OfFile(const ReplaceRules& rules);
  void OfFolder(const ReplaceRules& rules);

 private:
  // An upload, and the ETag that its key must have; or none, if it must not exist.
  struct Step {
    Upload* upload;
    std::optional<std::string> replaces;
  };

  std::optional<std::string> SeenAt(const std::string& path) const;
  void CheckStillAsSeen(std::span<const Step> steps) const;
  void CheckLockIsHeld() const;
  // Those of the paths that hold this output's files.
  std::vector<std::string> OursAmong(const std::vector<std::string>& paths) const;
  bool IsOurs(const std::string& path) const { return !OursAmong({path}).empty(); }
  std::vector<std::string> AllPaths() const;
  bool ChangesNothing(const Upload& upload) const;
  std::string MarkPath() const;
  void Mark();
  [[noreturn]] void FailOvertaken() const;

  void Complete(std::span<const Step> steps, bool is_conditional = true);
  void CompleteFolder(const ReplaceRules& rules, const EntryNames& outdated);
  // After a failure. Returns whether the folder is left marked.
  bool RollBackOrMark();

  const BucketStore& store_;
  const Bucket& bucket_;
  std::string key_;
  std::string output_;
  std::map<std::string, Upload>& uploads_;
  FolderLock lock_;
  // They are completed in this order.
  std::vector<Step> added_;
  std::vector<Step> replacing_;
  std::vector<Step> last_;
  bool was_marked_ = false;  // By an earlier writer.
  bool marks_ = false;
  // Once an old file may be gone, or the output may show, only going on gives a whole one.
  bool can_be_undone_ = true;
  std::vector<std::string> created_;  // The paths that did not exist before.
  bool is_in_doubt_ = false;          // Some writes may have succeeded without an answer.
};

// Runs the cleaning up after a failure or a cancellation, for some seconds at most. It never
// throws.
void CleanUpBriefly(const std::function<void()>& clean_up);

}  // namespace tensorhaul::io
