#include "io/local/local_store.h"

#include <fcntl.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <optional>

#include "base/fail.h"
#include "io/local/atomic_output.h"
#include "io/local/coherence.h"
#include "io/local/file_source.h"
#include "io/local/folder.h"
#include "io/local/work_folder.h"

namespace tensorhaul::io {
namespace {

namespace fs = std::filesystem;

// Tells which file or folder a path leads to, and when that last changed.
struct Stamp {
  explicit Stamp(const std::string& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) return;
    inode = status.st_ino;
    type = status.st_mode & S_IFMT;
    changed = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }
  bool operator==(const Stamp&) const = default;

  ino_t inode = 0;
  mode_t type = 0;  // 0 if nothing is there.
  std::pair<int64_t, int64_t> changed;
};

// What a reader found at each path that it looked at.
class Sightings {
 public:
  void Note(const std::string& path, const Stamp& stamp) {
    const std::scoped_lock lock(mutex_);
    if (!closed_ && stamp.type != S_IFDIR) seen_.emplace_back(path, stamp);
  }

  // Stops noting, and returns a path at which something else is by now.
  std::optional<std::string> Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    for (const auto& [path, stamp] : std::exchange(seen_, {})) {
      if (Stamp(path) != stamp) return path;
    }
    return std::nullopt;
  }

 private:
  std::mutex mutex_;
  bool closed_ = false;
  std::vector<std::pair<std::string, Stamp>> seen_;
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
    work::CheckNotHalfFilled(target);
    throw;
  }
  work::CheckNotHalfFilled(target);
}

class LocalStore final : public Store {
 public:
  explicit LocalStore(std::shared_ptr<Sightings> sightings = {})
      : sightings_(std::move(sightings)) {}

  EntryKind Examine(const std::string& key) const override {
    const Stamp stamp(key);
    if (sightings_) sightings_->Note(key, stamp);
    if (stamp.type == 0) return Exists(key) ? EntryKind::kBrokenLink : EntryKind::kAbsent;
    if (stamp.type == S_IFDIR) return EntryKind::kFolder;
    return stamp.type == S_IFREG ? EntryKind::kFile : EntryKind::kSpecial;
  }

  std::vector<std::string> List(const std::string& key) const override {
    std::vector<std::string> names = ListFolder(key);
    std::erase_if(names, IsWorkFolderName);
    return names;
  }

  SourcePtr Open(const std::string& key) const override {
    if (sightings_) sightings_->Note(key, Stamp(key));
    return OpenFile(key);
  }

  std::string RealKey(const std::string& key) const override {
    std::error_code ignored;
    return fs::canonical(key, ignored).string();
  }

  // As the path is written, or once its links are followed.
  bool Contains(const std::string& outer, const std::string& inner) const override {
    std::error_code ignored;
    const fs::path written = fs::absolute(inner, ignored);
    for (fs::path at : {fs::canonical(inner, ignored),
                        fs::canonical(written.parent_path(), ignored) / written.filename()}) {
      if (at.filename() == "..") continue;
      for (; !at.empty(); at = at.has_relative_path() ? at.parent_path() : fs::path()) {
        if (fs::equivalent(at, outer, ignored)) return true;
      }
    }
    return false;
  }

  void ReadOneVersion(const std::string& folder,
                      const std::function<void(const Store&)>& read) const override {
    constexpr int kAttempts = 3;
    for (int attempt = 1;; ++attempt) {
      // While it is open, no later folder can get its inode number.
      const Descriptor pinned = Descriptor::Open(folder.c_str(), O_PATH);
      const Stamp before(folder);
      const auto sightings = std::make_shared<Sightings>();
      std::exception_ptr failure;
      try {
        ReadUnlessHalfReplaced(folder, [&] { read(*std::make_shared<LocalStore>(sightings)); });
      } catch (const Error&) {
        failure = std::current_exception();
      }
      // If each file is still in place, all were there when the folder was last seen whole.
      const std::optional<std::string> changed = sightings->Close();
      const Stamp after(folder);
      if ((changed || before != after) && attempt < kAttempts) continue;
      // Logs and the like may come and go all the time, so in the end only what was read counts.
      if (changed || before.inode != after.inode) {
        Fail(ErrorKind::kCorrupt, folder,
             "{} was replaced each time that it was being opened; open it again",
             before.inode != after.inode ? "the folder" : Quoted(changed.value_or("")));
      }
      if (failure) std::rethrow_exception(failure);
      return;
    }
  }

  void Recover(const std::string& key, Output::Kind kind) const override {
    AtomicOutput::Recover(key, kind);
  }

  std::unique_ptr<Output> Begin(const std::string& key, Output::Kind kind) const override {
    return std::make_unique<AtomicOutput>(key, kind);
  }

  std::unique_ptr<Output> Join(const std::string& key, Output::Kind kind,
                               const std::string& token) const override {
    return IsFolder(token) ? std::make_unique<AtomicOutput>(key, kind, token) : nullptr;
  }

  bool AllowsSharedFiles(const std::string& key) const override { return IsCoherent(key); }

  // A link is removed, and not what it leads to.
  void RemoveFolder(const std::string& key) const override {
    const fs::path path = fs::absolute(key);
    work::RemoveFolder(RealKey(path.parent_path()) / path.filename());
  }

 private:
  std::shared_ptr<Sightings> sightings_;  // Only within ReadOneVersion.
};

}  // namespace

std::shared_ptr<const Store> MakeLocalStore() { return std::make_shared<LocalStore>(); }

}  // namespace tensorhaul::io
