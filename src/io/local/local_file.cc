#include "io/local/local_file.h"

#include <fcntl.h>

#include "base/fail.h"

namespace tensorhaul::io {

LocalFile::LocalFile(const std::filesystem::path& path, std::string shown_name, bool is_shared)
    : name_(std::move(shown_name)),
      file_(Descriptor::Open(path.c_str(), O_WRONLY | O_CREAT | (is_shared ? 0 : O_EXCL))) {
  if (!file_.valid()) FailSystem(name_, "create", errno);
}

void LocalFile::Reserve(int64_t size) {
  if (size == 0) return;
  const int result = Uninterrupted([&] { return CurrentSystem().Fallocate(file_.get(), size); });
  if (result < 0 && errno != EOPNOTSUPP && errno != ENOSYS && errno != EINVAL) {
    FailSystem(name_, fmt::format("reserve {} bytes", size), errno);
  }
}

void LocalFile::WriteAt(int64_t offset, std::span<const std::byte> bytes) {
  if (const int error = WriteFully(file_.get(), offset, bytes)) FailSystem(name_, "write", error);
  // Only a hint, so that the disk works while we compute; Finish reports any failure.
  constexpr size_t kWorthStarting = size_t{256} << 10;
  if (bytes.size() >= kWorthStarting) {
    sync_file_range(file_.get(), offset, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
  }
}

void LocalFile::Finish() {
  if (Uninterrupted([&] { return CurrentSystem().Fsync(file_.get()); }) < 0 && errno != EINVAL) {
    FailSystem(name_, "write", errno);
  }
  // Linux has closed the descriptor even if it reports EINTR.
  if (CurrentSystem().Close(file_.Release()) < 0 && errno != EINTR) {
    FailSystem(name_, "write", errno);
  }
}

}  // namespace tensorhaul::io
