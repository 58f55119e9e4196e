#include "formats/containers/zip/inflate.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/fail.h"

namespace tensorhaul::formats::zip {
namespace {

constexpr int64_t kStep = 1 << 17;
using Sink = std::function<void(std::string_view)>;

[[noreturn]] void FailDamaged(const io::Extent& stream, std::string_view why) {
  Fail(ErrorKind::kCorrupt, stream.source->name(),
       "the compressed record at byte {} is damaged: {}", stream.offset, why);
}

std::string InputAt(const io::Extent& stream, int64_t at) {
  return stream.Part(at, std::min(kStep, stream.size - at)).Read();
}

void InflateDeflate(const io::Extent& stream, const Sink& sink) {
  z_stream state{};
  if (inflateInit2(&state, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&state, inflateEnd);
  std::string output(kStep, '\0');
  for (int64_t at = 0; at < stream.size; at += kStep) {
    std::string input = InputAt(stream, at);
    state.next_in = reinterpret_cast<Bytef*>(input.data());
    state.avail_in = static_cast<uInt>(input.size());
    do {
      state.next_out = reinterpret_cast<Bytef*>(output.data());
      state.avail_out = kStep;
      const int status = inflate(&state, Z_NO_FLUSH);
      if (status < 0 && status != Z_BUF_ERROR) {
        FailDamaged(stream, state.msg != nullptr ? state.msg : "inflate failed");
      }
      sink({output.data(), output.size() - state.avail_out});
      if (status == Z_STREAM_END) return;
    } while (state.avail_out == 0);
  }
  FailDamaged(stream, "it ends early");
}

void InflateZstd(const io::Extent& stream, const Sink& sink) {
  const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> state(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (state == nullptr) throw std::bad_alloc();
  std::string output(kStep, '\0');
  size_t pending = 1;
  for (int64_t at = 0; at < stream.size; at += kStep) {
    const std::string input = InputAt(stream, at);
    ZSTD_inBuffer in{input.data(), input.size(), 0};
    ZSTD_outBuffer out{};
    do {
      out = {output.data(), output.size(), 0};
      pending = ZSTD_decompressStream(state.get(), &out, &in);
      if (ZSTD_isError(pending) != 0) FailDamaged(stream, ZSTD_getErrorName(pending));
      sink({output.data(), out.pos});
    } while (in.pos < in.size || (out.pos == out.size && pending != 0));
  }
  if (pending != 0) FailDamaged(stream, "it ends early");
}

class LazySource final : public io::Source {
 public:
  LazySource(std::shared_ptr<Inflater> inflater, io::Extent stream, Compression compression,
             int64_t size)
      : inflater_(std::move(inflater)),
        stream_(std::move(stream)),
        compression_(compression),
        size_(size) {}

  const std::string& name() const override { return stream_.source->name(); }
  int64_t size() const override { return size_; }
  void CheckUnchanged() const override { stream_.source->CheckUnchanged(); }
  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    Contents().ReadAt(offset, out);
  }

 private:
  const io::Source& Contents() const {
    const std::scoped_lock lock(mutex_);
    if (contents_ == nullptr) {
      io::SourcePtr contents = inflater_->Inflate(stream_, compression_, size_);
      if (contents->size() != size_) FailDamaged(stream_, "it holds less than its stated size");
      contents_ = std::move(contents);
    }
    return *contents_;
  }

  std::shared_ptr<Inflater> inflater_;
  io::Extent stream_;
  Compression compression_;
  int64_t size_;
  mutable std::mutex mutex_;
  mutable io::SourcePtr contents_;
};

}  // namespace

io::SourcePtr Inflater::Inflate(const io::Extent& stream, Compression compression, int64_t limit) {
  const std::scoped_lock lock(mutex_);
  const std::string& name = stream.source->name();
  const int64_t start = spill_.Mark();
  const auto held = std::make_shared<std::string>();
  int64_t size = 0;
  const Sink sink = [&](std::string_view bytes) {
    size += std::ssize(bytes);
    if (size > limit) FailDamaged(stream, fmt::format("it expands to over {} bytes", limit));
    held->append(bytes);
    if (size > memory_left_) spill_.Append(std::exchange(*held, {}), name);
  };
  (compression == Compression::kZstd ? InflateZstd : InflateDeflate)(stream, sink);
  if (size > memory_left_) return spill_.Since(start, name);
  memory_left_ -= size;
  held->shrink_to_fit();
  return io::WrapMemory(io::AsBytes(*held), name, held);
}

io::SourcePtr Inflater::InflateLater(const io::Extent& stream, Compression compression,
                                     int64_t size) {
  return std::make_shared<LazySource>(shared_from_this(), stream, compression, size);
}

}  // namespace tensorhaul::formats::zip
