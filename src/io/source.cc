#include "io/source.h"

#include <algorithm>
#include <atomic>

#include "base/fail.h"

namespace tensorhaul::io {
namespace {

std::atomic<int64_t> live_remote_sources = 0;

class MemorySource final : public Source {
 public:
  MemorySource(std::span<const std::byte> bytes, std::string name,
               std::shared_ptr<const void> owner)
      : bytes_(bytes), name_(std::move(name)), owner_(std::move(owner)) {}

  const std::string& name() const override { return name_; }
  int64_t size() const override { return std::ssize(bytes_); }
  const std::byte* memory() const override { return bytes_.data(); }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CheckRange(offset, std::ssize(out));
    std::ranges::copy(bytes_.subspan(offset, out.size()), out.begin());
  }

 private:
  std::span<const std::byte> bytes_;
  std::string name_;
  std::shared_ptr<const void> owner_;
};

}  // namespace

LiveRemoteSource::LiveRemoteSource() { ++live_remote_sources; }
LiveRemoteSource::~LiveRemoteSource() { --live_remote_sources; }
bool LiveRemoteSource::AreAny() { return live_remote_sources > 0; }

void Source::CheckRange(int64_t offset, int64_t length) const {
  if (offset < 0 || length < 0 || offset > size() || length > size() - offset) {
    Fail(ErrorKind::kTruncated, name(),
         "truncated: {} bytes are needed at offset {}, but it has {}", length, offset, size());
  }
}

void Source::ReadBatch(std::span<const Request> requests) const {
  for (const Request& request : requests) ReadAt(request.offset, request.out);
}

std::string Source::ReadString(int64_t offset, int64_t length) const {
  CheckRange(offset, length);
  std::string text(length, '\0');
  ReadAt(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

SourcePtr WrapMemory(std::span<const std::byte> bytes, std::string name,
                     std::shared_ptr<const void> owner) {
  return std::make_shared<MemorySource>(bytes, std::move(name), std::move(owner));
}

std::string Source::ReadAll(int64_t limit) const {
  if (size() > limit) {
    Fail(ErrorKind::kUnsupported, name(), "has {} bytes; the limit for such a file is {}", size(),
         limit);
  }
  return ReadString(0, size());
}

Extent Extent::Part(int64_t start, int64_t length) const {
  if (start < 0 || length < 0 || start > size || length > size - start) {
    Fail(ErrorKind::kTruncated, source->name(),
         "truncated: {} bytes are needed at offset {} of a part that has {}", length, start, size);
  }
  return {source, offset + start, length};
}

bool SameBytes(const Extent& a, const Extent& b) {
  constexpr int64_t kStep = int64_t{128} << 10;
  if (a.size != b.size) return false;
  for (int64_t at = 0; at < a.size; at += kStep) {
    const int64_t size = std::min(kStep, a.size - at);
    if (a.Part(at, size).Read() != b.Part(at, size).Read()) return false;
  }
  return true;
}

}  // namespace tensorhaul::io
