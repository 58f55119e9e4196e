#include "io/local/file_source.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <atomic>
#include <cstdlib>

#include "base/fail.h"
#include "io/local/mapped_range.h"
#include "io/local/page_cache.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {
namespace {

std::atomic<int64_t> kept_descriptors = 0;

// The job that hosts us needs descriptors too, so we keep at most a quarter of them.
bool ClaimDescriptor() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (++kept_descriptors <= static_cast<int64_t>(limit.rlim_cur / 4)) return true;
  --kept_descriptors;
  return false;
}

bool MayMap() {
  const char* setting = std::getenv("TENSORHAUL_MMAP");
  return setting == nullptr || std::string_view(setting) != "0";
}

class FileSource final : public Source {
 public:
  explicit FileSource(const std::filesystem::path& path)
      : name_(path.string()), absolute_(std::filesystem::absolute(path).string()) {
    Descriptor file = Open();
    opened_ = Status(file);
    if (!S_ISREG(opened_.st_mode)) Fail(ErrorKind::kUnsupported, name_, "not a regular file");
    if (ClaimDescriptor()) kept_ = std::move(file);
  }
  FileSource(const FileSource&) = delete;
  FileSource& operator=(const FileSource&) = delete;
  ~FileSource() override {
    if (kept_.valid()) --kept_descriptors;
  }

  const std::string& name() const override { return name_; }
  int64_t size() const override { return opened_.st_size; }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CheckRange(offset, std::ssize(out));
    Descriptor reopened;
    const int error = ReadFully(Borrow(reopened), offset, out);
    if (error == kEndOfFile) {
      Fail(ErrorKind::kTruncated, name_, "the file was truncated while it was being read");
    }
    if (error != 0) FailSystem(name_, "read", error);
  }

  std::unique_ptr<MappedRange> Map(int64_t offset, int64_t length) const override {
    Descriptor reopened;
    return may_map_ ? MapUnderLease(Borrow(reopened), offset, length) : nullptr;
  }

  bool IsCold(int64_t offset) const override {
    Descriptor reopened;
    return ReadWaits(Borrow(reopened), offset);
  }

  void Prefetch(int64_t offset, int64_t length, bool generous) const override {
    Descriptor reopened;
    if (may_map_) {
      FillPageCache(Borrow(reopened), size(), offset, length, generous);
    } else {
      StartReading(Borrow(reopened), offset, offset + length);
    }
  }

  void CheckUnchanged() const override {
    if (kept_.valid()) {
      CheckSame(kept_);
    } else {
      Reopen();
    }
  }

 private:
  Descriptor Open() const {
    // Without O_NONBLOCK, opening a named pipe would wait for ever.
    Descriptor file = Descriptor::Open(absolute_.c_str(), O_RDONLY | O_NONBLOCK);
    // A file server holds a write lease. The kernel takes that away if it is not given up in time.
    if (!file.valid() && errno == EWOULDBLOCK) file = Descriptor::Open(absolute_.c_str(), O_RDONLY);
    if (!file.valid()) FailSystem(name_, "open", errno);
    return file;
  }

  Descriptor Reopen() const {
    Descriptor file = Open();
    CheckSame(file);
    return file;
  }

  // The kept descriptor, else a new one that `reopened` owns.
  int Borrow(Descriptor& reopened) const {
    if (kept_.valid()) return kept_.get();
    reopened = Reopen();
    return reopened.get();
  }

  struct stat Status(const Descriptor& file) const {
    struct stat status{};
    if (Uninterrupted([&] { return CurrentSystem().Fstat(file.get(), &status); }) < 0) {
      FailSystem(name_, "read", errno);
    }
    return status;
  }

  void CheckSame(const Descriptor& file) const {
    const struct stat now = Status(file);
    if (now.st_ino != opened_.st_ino || now.st_size != opened_.st_size ||
        now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
      Fail(ErrorKind::kCorrupt, name_, "the file has changed since it was opened; open it again");
    }
  }

  std::string name_;
  std::string absolute_;
  struct stat opened_{};
  Descriptor kept_;
  bool may_map_ = MayMap();
};

}  // namespace

SourcePtr OpenFile(const std::filesystem::path& path) {
  if (path.empty()) Fail(ErrorKind::kInvalidArgument, "", "the path is empty");
  return std::make_shared<FileSource>(path);
}

}  // namespace tensorhaul::io
