#include "io/remote/s3/streamed_file.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/dims.h"
#include "base/fail.h"

namespace tensorhaul::io {
namespace {

constexpr int64_t kLeastPartBytes = int64_t{8} << 20;
constexpr int64_t kMostParts = 10'000;
// A format's framing comes first, and lies all over the file. It must not take each part's memory.
constexpr int64_t kMostEarlyBytes = int64_t{256} << 10;

class StreamedFile final : public OutputFile {
 public:
  StreamedFile(const UploadOwner& owner, Upload& upload) : owner_(owner), upload_(upload) {}

  bool is_streamed() const override { return true; }

  void Reserve(int64_t size) override {
    missing_ = size_ = size;
    if (size <= kLeastPartBytes && owner_.holds(size)) {
      upload_.held.resize(size);
      return;
    }
    part_bytes_ = std::max(kLeastPartBytes, CeilDiv(size, kMostParts));
    upload_.parts.resize(std::max<int64_t>(CeilDiv(size, part_bytes_), 1));
    upload_.Start(owner_.bucket, owner_.output);
    owner_.announce(upload_);
  }

  void WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    if (offset < 0 || std::ssize(bytes) > size_ - offset) FailMiscounted();
    missing_ -= std::ssize(bytes);
    if (upload_.id.empty()) {
      std::ranges::copy(bytes, reinterpret_cast<std::byte*>(upload_.held.data()) + offset);
      return;
    }
    while (!bytes.empty()) {
      const int64_t length = std::min(std::ssize(bytes), part_bytes_ - (offset % part_bytes_));
      Fill(offset / part_bytes_, offset % part_bytes_, bytes.first(length));
      offset += length;
      bytes = bytes.subspan(length);
    }
  }

  void Finish() override {
    if (missing_ != 0 || !filling_.empty()) FailMiscounted();
    if (!upload_.id.empty() && size_ == 0)
      upload_.parts[0] = upload_.SendPart(owner_.bucket, 0, {});
    owner_.sender.Drain();
    upload_.is_finished = true;
    if (!upload_.id.empty()) owner_.announce(upload_);
  }

 private:
  struct Part {
    int64_t filled = 0;
    std::vector<std::pair<int64_t, std::string>> early{};  // What came before it had memory.
    Scratch buffer{};
    std::byte* memory = nullptr;
  };

  void Fill(int64_t index, int64_t offset, std::span<const std::byte> bytes) {
    const int64_t size = std::min(part_bytes_, size_ - (index * part_bytes_));
    std::unique_lock lock(mutex_);
    Part& part = filling_[index];
    if (part.memory == nullptr) {
      if (part.filled + std::ssize(bytes) < std::min(size, kMostEarlyBytes)) {
        part.early.emplace_back(
            offset, std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
        part.filled += std::ssize(bytes);
        return;
      }
      part.buffer = owner_.sender.TakeBuffer();
      part.memory = part.buffer.Get(part_bytes_);
      for (const auto& [at, text] : std::exchange(part.early, {})) {
        std::ranges::copy(AsBytes(text), part.memory + at);
      }
    }
    lock.unlock();
    std::ranges::copy(bytes, part.memory + offset);
    lock.lock();
    part.filled += std::ssize(bytes);
    if (part.filled < size) return;
    const std::span<const std::byte> whole(part.memory, size);
    Scratch buffer = std::move(part.buffer);
    filling_.erase(index);
    lock.unlock();
    owner_.sender.Start(std::move(buffer), size,
                        [&bucket = owner_.bucket, &upload = upload_, index, whole] {
                          upload.parts[index] = upload.SendPart(bucket, index, whole);
                        });
  }

  [[noreturn]] void FailMiscounted() const {
    Fail(ErrorKind::kUnsupported, owner_.bucket.root() + upload_.path,
         "a file at a URL must have each of its {} bytes written once", size_);
  }

  const UploadOwner& owner_;
  Upload& upload_;
  int64_t size_ = 0;
  int64_t part_bytes_ = kLeastPartBytes;
  std::atomic<int64_t> missing_ = 0;
  std::mutex mutex_;
  std::map<int64_t, Part> filling_;  // By index.
};

}  // namespace

std::unique_ptr<OutputFile> MakeStreamedFile(const UploadOwner& owner, Upload& upload) {
  return std::make_unique<StreamedFile>(owner, upload);
}

}  // namespace tensorhaul::io
