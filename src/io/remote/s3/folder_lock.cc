#include "io/remote/s3/folder_lock.h"

#include <array>
#include <chrono>
#include <map>
#include <thread>

#include "io/interruption.h"
#include "io/remote/s3/upload.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

std::string LockPrefix() { return fmt::format("{}lock-", kWorkPrefix); }

}  // namespace

FolderLock::FolderLock(const BucketStore& store, std::string prefix, const std::string& output)
    : store_(store), prefix_(std::move(prefix)), path_(prefix_ + LockPrefix() + output) {}

std::vector<std::string> FolderLock::Others() const {
  store_.Forget();
  std::vector<std::string> paths;
  const auto listing = store_.ListingAt(prefix_);
  for (const auto& [name, version] : listing->files) {
    if (name.starts_with(LockPrefix()) && prefix_ + name != path_) paths.push_back(prefix_ + name);
  }
  return paths;
}

void FolderLock::AwaitOthers() const {
  std::map<std::string, std::chrono::steady_clock::time_point> first_seen;
  for (auto others = Others(); !others.empty(); others = Others()) {
    const auto now = std::chrono::steady_clock::now();
    std::erase_if(others, [&](const std::string& path) {
      return now - first_seen.try_emplace(path, now).first->second < PatienceWithSilence();
    });
    store_.bucket()->Remove(others);
    PollWhileWaiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

bool FolderLock::Take() {
  const Bucket& bucket = *store_.bucket();
  // A writer that may not delete must fail before it has left anything.
  bucket.Remove(std::array{path_});
  is_taken_ = true;
  bucket.Send(RequestToPut(bucket, path_, AsBytes(path_)), "write it");
  return Others().empty();
}

bool FolderLock::IsStillHeld() const {
  const Bucket& bucket = *store_.bucket();
  const HttpResponse answer = Perform(bucket.CallFor({"HEAD", path_}));
  if (answer.ok() || answer.status == 404) return answer.ok();
  throw bucket.Explain(bucket.root() + path_, "read it", answer);
}

void FolderLock::Release() {
  if (is_taken_) store_.bucket()->Remove(std::array{path_});
  is_taken_ = false;
}

}  // namespace tensorhaul::io
