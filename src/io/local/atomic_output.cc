#include "io/local/atomic_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <exception>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "base/text.h"
#include "io/folder.h"
#include "io/local/folder_edits.h"
#include "io/local/work_folder.h"

namespace tensorhaul::io {
namespace {

namespace fs = std::filesystem;

// Python's pathlib and abspath turn "s3://bucket" into "s3:/bucket", maybe below another folder.
bool IsUrl(const fs::path& path) {
  constexpr auto kSchemes = std::to_array<std::string_view>(
      {"abfs:", "az:", "file:", "gcs:", "gs:", "hdfs:", "hf:", "http:", "https:", "s3:", "s3a:"});
  if (path.string().find("://") != std::string::npos) return true;
  fs::path above;
  for (const fs::path& part : path.parent_path()) {
    const std::string name = Lowercase(part.string());
    const bool is_scheme =
        above.empty() ? name.ends_with(':') : std::ranges::count(kSchemes, name) > 0;
    above /= part;
    if (is_scheme && !Exists(above)) return true;
  }
  return false;
}

// A link to a folder is followed. A link to a file is replaced, since it may lead into a cache.
fs::path Resolve(const fs::path& target) {
  if (target.empty()) Fail(ErrorKind::kInvalidArgument, "", "the output path is empty");
  if (IsUrl(target)) {
    Fail(ErrorKind::kUnsupported, target.string(),
         "this is a URL, but only local paths can be written; write to one, and upload that");
  }
  std::error_code error;
  fs::path path = fs::absolute(target, error);
  if (!path.has_filename()) path = path.parent_path();
  if (!error) {
    path = IsFolder(path) ? fs::canonical(path, error)
                          : fs::weakly_canonical(path.parent_path(), error) / path.filename();
  }
  if (error) FailSystem(target.string(), "resolve the path", error.value());
  return path;
}

// Tells which folder a path leads to, and when its entries last changed.
struct Stamp {
  explicit Stamp(const fs::path& folder) {
    struct stat status{};
    if (stat(folder.c_str(), &status) != 0) return;
    inode = status.st_ino;
    changed = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }
  bool operator==(const Stamp&) const = default;

  ino_t inode = 0;
  std::pair<int64_t, int64_t> changed;
};

void ReadUnlessHalfReplaced(const fs::path& folder, const std::function<void()>& read) {
  std::error_code ignored;
  fs::path target = fs::weakly_canonical(fs::absolute(folder, ignored), ignored);
  if (!target.has_filename()) target = target.parent_path();
  work::CheckNotHalfFilled(target);
  try {
    read();
  } catch (const Error& error) {
    // A job that is told of no checkpoint would start afresh.
    if (error.kind() == ErrorKind::kNotFound) work::CheckNotMovedAway(target);
    throw;
  }
  work::CheckNotHalfFilled(target);
}

}  // namespace

bool IsWorkFolderName(std::string_view name) { return name.starts_with(work::kPrefix); }

void ReadOneVersion(const fs::path& folder, const std::function<void()>& read) {
  constexpr int kAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    // While it is open, no later folder can get its inode number.
    const Descriptor pinned = Descriptor::Open(folder.c_str(), O_PATH);
    const Stamp before(folder);
    std::exception_ptr failure;
    try {
      ReadUnlessHalfReplaced(folder, read);
    } catch (const Error&) {
      failure = std::current_exception();
    }
    const Stamp after(folder);
    if (before != after && attempt < kAttempts) continue;
    // Logs and the like may come and go all the time, so in the end only the folder itself counts.
    if (before.inode != after.inode) {
      Fail(ErrorKind::kCorrupt, folder.string(),
           "the folder was replaced each time that it was being opened; open it again");
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
}

void AtomicOutput::Recover(const fs::path& target) { work::Recover(Resolve(target)); }

AtomicOutput::AtomicOutput(const fs::path& target, Kind kind)
    : shown_(target), target_(Resolve(target)), kind_(kind) {
  work::Recover(target_);
  work_ = work::Create(target_, shown_.string(), lock_);
}

AtomicOutput::~AtomicOutput() {
  try {
    if (lock_.valid()) work::FinishOrRollBack(work_, target_, lock_);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The work folder stays, and the next run recovers it.
  }
}

void AtomicOutput::RequireSpace(int64_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(work_, error);
  // Root may use the reserved blocks, and some network file systems report no size at all.
  const uintmax_t free = geteuid() == 0 ? space.free : space.available;
  if (!error && space.capacity > 0 && std::cmp_less(free, bytes)) {
    throw Error(
        ErrorKind::kIo, shown_.string(),
        fmt::format("not enough disk space: {} bytes are needed and {} are free", bytes, free),
        ENOSPC);
  }
}

OutputFile AtomicOutput::Create(std::string_view name) const {
  if (kind_ == Kind::kFile) return {work_ / "new", shown_.string()};
  const fs::path path = work_ / "new" / name;
  MakeFolder(path.parent_path());
  return {path, (shown_ / name).string()};
}

std::vector<std::string> AtomicOutput::Entries() const { return ListFolder(work_ / "new"); }

void AtomicOutput::Publish(const std::function<bool(const std::string&)>& is_outdated) {
  const fs::path output = work_ / "new";
  if (kind_ == Kind::kFolder) SyncFolderTree(output);
  CopyPermissions(target_, output);
  if (kind_ == Kind::kFile || !IsPresent(target_)) {
    Rename(output, target_);
    SyncFolder(work_.parent_path());
  } else {
    work::ReplaceFolder(work_, target_, is_outdated);
  }
  work::FinishOrRollBack(work_, target_, lock_);
}

}  // namespace tensorhaul::io
