#include "io/local/atomic_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "base/text.h"
#include "io/local/file_source.h"
#include "io/local/folder.h"
#include "io/local/folder_edits.h"
#include "io/local/local_file.h"
#include "io/local/publish_lock.h"
#include "io/local/work_folder.h"

namespace tensorhaul::io {
namespace {

namespace fs = std::filesystem;

// Of any scheme, and even if mangled: Python's pathlib and abspath turn "s3://bucket" into
// "s3:/bucket", maybe below another folder.
bool LooksLikeUrl(const fs::path& path) {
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
  if (LooksLikeUrl(target)) {
    Fail(ErrorKind::kUnsupported, target.string(),
         "this is a URL, but here only local paths can be written; save and convert take s3:// and "
         "gs://, as a string");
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

std::string ReceiptName(int64_t rank) { return fmt::format("receipt-{}", rank); }

}  // namespace

bool IsWorkFolderName(std::string_view name) { return name.starts_with(work::kPrefix); }

void AtomicOutput::Recover(const fs::path& target, Kind kind) {
  const fs::path resolved = Resolve(target);
  if (kind == Kind::kFolder) {
    work::Recover(resolved);
  } else {
    work::RecoverNowAndThen(resolved);
  }
}

AtomicOutput::AtomicOutput(const fs::path& target, Kind kind)
    : shown_(target), target_(Resolve(target)), kind_(kind) {
  work_ = work::Create(target_, shown_.string(), lock_);
}

AtomicOutput::~AtomicOutput() {
  try {
    if (lock_.valid() && process_ == getpid()) work::FinishOrRollBack(work_, target_, lock_);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The work folder stays, and the next run recovers it.
  }
}

void AtomicOutput::RequireSpace(int64_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(work_, error);
  // The blocks that are reserved for root do not count, since root in a container cannot use them.
  const uintmax_t free = space.available;
  // Some network file systems report no size at all.
  if (!error && space.capacity > 0 && std::cmp_less(free, bytes)) {
    throw Error(
        ErrorKind::kIo, shown_.string(),
        fmt::format("not enough disk space: {} bytes are needed and {} are free", bytes, free),
        ENOSPC);
  }
}

std::unique_ptr<OutputFile> AtomicOutput::Open(std::string_view name, bool is_shared) {
  if (kind_ == Kind::kFile) {
    return std::make_unique<LocalFile>(work_ / "new", shown_.string(), is_shared);
  }
  const fs::path path = work_ / "new" / name;
  // Once its owner has discarded the work folder, a process that joined must not bring it back.
  if (!IsPresent(work_)) FailSystem((shown_ / name).string(), "create", ENOENT);
  MakeFolder(path.parent_path());
  return std::make_unique<LocalFile>(path, (shown_ / name).string(), is_shared);
}

std::unique_ptr<OutputFile> AtomicOutput::Create(std::string_view name) {
  return Open(name, false);
}
std::unique_ptr<OutputFile> AtomicOutput::Share(std::string_view name) { return Open(name, true); }

void AtomicOutput::LeaveReceipt(int64_t rank, std::string_view text) {
  const fs::path draft = work_ / (ReceiptName(rank) + ".draft");
  LocalFile file(draft, shown_.string());
  file.WriteAt(0, AsBytes(text));
  file.Finish();
  Rename(draft, work_ / ReceiptName(rank));
}

std::optional<std::string> AtomicOutput::FindReceipt(int64_t rank) const {
  // Opening the folder has an NFS client forget which names it knew to be absent.
  const Descriptor folder = Descriptor::Open(work_.c_str(), O_RDONLY | O_DIRECTORY);
  if (!folder.valid()) FailSystem(shown_.string(), "open its temporary folder", errno);
  const fs::path path = work_ / ReceiptName(rank);
  if (!IsPresent(path)) return std::nullopt;
  return Extent::Whole(OpenFile(path)).Read();
}

std::vector<std::string> AtomicOutput::Entries() const { return ListFolder(work_ / "new"); }

void AtomicOutput::Publish(const ReplaceRules& rules) {
  if (kind_ == Kind::kFile) {
    PublishFile(rules);
  } else {
    PublishFolder(rules);
  }
  work::FinishOrRollBack(work_, target_, lock_);
}

void AtomicOutput::PublishFile(const ReplaceRules& rules) {
  const fs::path output = work_ / "new";
  if (rules.check) rules.check();
  CopyPermissions(target_, output);
  if (rules.replaces_file) {
    Rename(output, target_);
  } else if (!RenameUnlessTaken(output, target_)) {
    // The rules can say best what to do about it.
    if (rules.check) rules.check();
    Fail(ErrorKind::kExists, shown_.string(), "already exists");
  }
  SyncFolder(work_.parent_path());
}

void AtomicOutput::PublishFolder(const ReplaceRules& rules) {
  SyncFolderTree(work_ / "new");
  work::LockForPublishing(work_, target_, shown_.string(), rules.poll);
  const fs::path output = work_ / "new";
  const EntryNames outdated = rules.check ? rules.check() : EntryNames();
  CopyPermissions(target_, output);
  if (IsPresent(target_)) {
    work::ReplaceFolder(work_, target_, outdated);
  } else {
    Rename(output, target_);
    SyncFolder(work_.parent_path());
  }
}

}  // namespace tensorhaul::io
