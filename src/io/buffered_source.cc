#include "io/buffered_source.h"

#include <algorithm>

namespace tensorhaul::io {
namespace {

class BufferedSource final : public Source {
 public:
  BufferedSource(SourcePtr source, std::vector<Buffered> buffers)
      : source_(std::move(source)), buffers_(std::move(buffers)) {}

  const std::string& name() const override { return source_->name(); }
  int64_t size() const override { return source_->size(); }
  void CheckUnchanged() const override { source_->CheckUnchanged(); }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    for (const auto& [start, bytes] : buffers_) {
      if (offset < start || offset - start > std::ssize(bytes) - std::ssize(out)) continue;
      std::ranges::copy(AsBytes(bytes).subspan(offset - start, out.size()), out.begin());
      return;
    }
    source_->ReadAt(offset, out);
  }

 private:
  SourcePtr source_;
  std::vector<Buffered> buffers_;
};

}  // namespace

SourcePtr WithBuffers(SourcePtr source, std::vector<Buffered> buffers) {
  return std::make_shared<BufferedSource>(std::move(source), std::move(buffers));
}

}  // namespace tensorhaul::io
