#include "io/local/local_file.h"

#include <fcntl.h>

#include "base/fail.h"

namespace tensorhaul::io {
namespace {

constexpr size_t kLargeWrite = size_t{256} << 10;

}  // namespace

LocalFile::LocalFile(const std::filesystem::path& path, std::string shown_name, bool is_shared)
    : path_(path),
      name_(std::move(shown_name)),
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

void LocalFile::BypassCache() { direct_ = DirectWriter::Open(file_.get()); }

void LocalFile::WriteAt(int64_t offset, std::span<const std::byte> bytes) {
  if (direct_ != nullptr && bytes.size() >= kLargeWrite) {
    // Other writes may share the first and the last page, so those go through the cache.
    const int64_t head = -offset & (DirectWriter::kPage - 1);
    const auto pages = bytes.subspan(head, (std::ssize(bytes) - head) & -DirectWriter::kPage);
    const int error = direct_->Write(offset + head, pages);
    if (error != 0 && error != EINVAL) FailSystem(name_, "write", error);
    // A device whose blocks are larger than a page refuses, and the cache then takes it all.
    if (error == 0) {
      WriteCached(offset, bytes.first(head));
      offset += head + std::ssize(pages);
      bytes = bytes.subspan(head + pages.size());
    }
  }
  WriteCached(offset, bytes);
}

void LocalFile::WriteCached(int64_t offset, std::span<const std::byte> bytes) {
  if (const int error = WriteFully(file_.get(), offset, bytes)) FailSystem(name_, "write", error);
  // Only a hint, so that the disk works while we compute; Finish reports any failure.
  if (bytes.size() >= kLargeWrite) {
    sync_file_range(file_.get(), offset, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
  }
}

void LocalFile::ReadBack(int64_t offset, std::span<std::byte> out) {
  if (!reader_.valid()) reader_ = Descriptor::Open(path_.c_str(), O_RDONLY);
  const int error = reader_.valid() ? ReadFully(reader_.get(), offset, out) : errno;
  if (error != 0) FailSystem(name_, "read back", error == kEndOfFile ? EIO : error);
}

void LocalFile::Finish() {
  reader_ = Descriptor();
  direct_.reset();
  if (Uninterrupted([&] { return CurrentSystem().Fsync(file_.get()); }) < 0 && errno != EINVAL) {
    FailSystem(name_, "write", errno);
  }
  // Linux has closed the descriptor even if it reports EINTR.
  if (CurrentSystem().Close(file_.Release()) < 0 && errno != EINTR) {
    FailSystem(name_, "write", errno);
  }
}

}  // namespace tensorhaul::io
