#include "io/spill_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "base/fail.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {
namespace {

class SpilledSource final : public Source {
 public:
  SpilledSource(std::string name, std::shared_ptr<const Descriptor> file, int64_t start,
                int64_t size)
      : name_(std::move(name)), file_(std::move(file)), start_(start), size_(size) {}

  const std::string& name() const override { return name_; }
  int64_t size() const override { return size_; }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CheckRange(offset, std::ssize(out));
    if (const int error = ReadFully(file_->get(), start_ + offset, out)) {
      FailSystem(name_, "read back a decompressed record", error == kEndOfFile ? EIO : error);
    }
  }

 private:
  std::string name_;
  std::shared_ptr<const Descriptor> file_;
  int64_t start_;
  int64_t size_;
};

}  // namespace

int64_t SpillFile::Mark() {
  // After a fork both processes would append to one file.
  if (std::exchange(owner_, getpid()) != getpid()) {
    file_ = nullptr;
    size_ = 0;
  }
  return size_;
}

void SpillFile::Append(std::string_view bytes, const std::string& name) {
  constexpr std::string_view kAction = "decompress into the temporary folder (set TMPDIR)";
  if (file_ == nullptr) {
    const char* folder = std::getenv("TMPDIR");
    std::string path = fmt::format("{}/tensorhaul-XXXXXX", folder != nullptr ? folder : "/tmp");
    Descriptor file(mkostemp(path.data(), O_CLOEXEC));
    if (!file.valid()) FailSystem(name, kAction, errno);
    unlink(path.c_str());
    file_ = std::make_shared<Descriptor>(std::move(file));
  }
  if (const int error = WriteFully(file_->get(), size_, AsBytes(bytes))) {
    FailSystem(name, kAction, error);
  }
  size_ += std::ssize(bytes);
}

SourcePtr SpillFile::Since(int64_t mark, std::string name) const {
  return std::make_shared<SpilledSource>(std::move(name), file_, mark, size_ - mark);
}

}  // namespace tensorhaul::io
