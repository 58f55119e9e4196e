#include "io/remote/remote_source.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "base/fail.h"
#include "base/text.h"
#include "io/ranges.h"

namespace tensorhaul::io {
namespace {

// A small read takes this much at once, since a parser will want what lies beside it.
constexpr int64_t kBlockBytes = int64_t{64} << 10;
constexpr size_t kKeptBlocks = 4;
constexpr int64_t kMostRequestBytes = int64_t{8} << 20;
// A file of this size may come whole from a server that knows no ranges.
constexpr int64_t kMostUnrangedBytes = int64_t{32} << 20;
constexpr int64_t kPreloadGapBytes = int64_t{256} << 10;
constexpr int64_t kPreloadRoundBytes = int64_t{64} << 20;

std::string_view BareTag(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  return etag.size() >= 2 && etag.starts_with('"') ? etag.substr(1, etag.size() - 2) : etag;
}

bool Differ(std::string_view a, std::string_view b) { return !a.empty() && !b.empty() && a != b; }

class RemoteSource final : public Source {
 public:
  RemoteSource(RemoteFile file, FileVersion version, std::string head)
      : file_(std::move(file)), version_(std::move(version)) {
    if (!head.empty()) kept_[0] = std::move(head);
  }

  const std::string& name() const override { return file_.name; }
  int64_t size() const override { return version_.size; }
  ReadCosts costs() const override {
    return {.gap_bytes = int64_t{1} << 20, .has_latency = true, .is_remote = true};
  }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CheckRange(offset, std::ssize(out));
    if (std::ssize(out) >= kBlockBytes) {
      ReadBatch(std::array{Request{offset, out}});
    } else if (!CopyKept(offset, std::ssize(out), out.data())) {
      const int64_t start = std::max<int64_t>(std::min(offset, size() - kBlockBytes), 0);
      std::string block(std::min(kBlockBytes, size()), '\0');
      ReadBatch(std::array{Request{start, std::as_writable_bytes(std::span(block))}});
      std::ranges::copy(AsBytes(block).subspan(offset - start, out.size()), out.begin());
      const std::scoped_lock lock(mutex_);
      if (blocks_.size() == kKeptBlocks) blocks_.pop_front();
      blocks_.emplace_back(start, std::move(block));
    }
  }

  void ReadBatch(std::span<const Request> requests) const override {
    std::vector<Call> calls;
    std::vector<const RemoteSource*> sources;
    for (const auto& [offset, out, other] : requests) {
      const RemoteSource& source = other != nullptr ? Of(*other) : *this;
      source.CheckRange(offset, std::ssize(out));
      if (source.CopyKept(offset, std::ssize(out), out.data())) continue;
      for (int64_t at = 0; at < std::ssize(out); at += kMostRequestBytes) {
        const int64_t length = std::min(kMostRequestBytes, std::ssize(out) - at);
        calls.push_back(source.CallFor(offset + at, out.subspan(at, length)));
        sources.push_back(&source);
      }
    }
    Perform(calls);
    for (size_t i = 0; i < calls.size(); ++i) sources[i]->CheckAnswered(calls[i].response);
  }

  void Preload(std::span<const Range> wanted) const override {
    RangeList missing;
    for (const Range& range : wanted) {
      if (!Of(*range.source).CopyKept(range.offset, range.size, nullptr))
        missing.push_back({range});
    }
    SortRanges(missing);
    for (auto first = missing.begin(), last = first; first != missing.end(); first = last) {
      std::vector<Range> merged;
      for (int64_t bytes = 0; last != missing.end() && bytes < kPreloadRoundBytes; ++last) {
        bytes += AppendMerged(merged, last->first, kPreloadGapBytes);
      }
      ReadAndKeep(merged, {first, last});
    }
  }

 private:
  static const RemoteSource& Of(const Source& remote) {
    return dynamic_cast<const RemoteSource&>(remote);
  }

  // Each of the sorted ranges lies in one of the merged ones.
  void ReadAndKeep(std::span<const Range> merged, std::span<const StridedRange> ranges) const {
    std::deque<std::string> texts;
    std::vector<Request> requests;
    for (const auto& [source, offset, length] : merged) {
      const std::span memory(texts.emplace_back(length, '\0'));
      requests.push_back({offset, std::as_writable_bytes(memory), source});
    }
    ReadBatch(requests);
    size_t around = 0;
    for (const StridedRange& one : ranges) {
      const auto& [source, offset, length] = one.first;
      while (!merged[around].Contains(one.first)) ++around;
      const std::scoped_lock lock(Of(*source).mutex_);
      std::string& kept = Of(*source).kept_[offset];
      if (std::ssize(kept) < length)
        kept.assign(texts[around], offset - merged[around].offset, length);
    }
  }

  // Whether the bytes are in memory. With `out`, they are copied there.
  bool CopyKept(int64_t offset, int64_t length, std::byte* out) const {
    const auto copy_from = [&](const auto& piece) {
      const auto& [start, bytes] = piece;
      if (offset < start || offset - start > std::ssize(bytes) - length) return false;
      if (out != nullptr) std::ranges::copy(AsBytes(bytes).subspan(offset - start, length), out);
      return true;
    };
    const std::scoped_lock lock(mutex_);
    const auto after = kept_.upper_bound(offset);
    return length == 0 || std::ranges::any_of(blocks_, copy_from) ||
           (after != kept_.begin() && (copy_from(*std::prev(after)) || copy_from(*kept_.begin())));
  }

  Call CallFor(int64_t offset, std::span<std::byte> out) const {
    Call call = file_.get(version_.etag);
    call.offset = offset;
    call.memory = out;
    // Some gateways ignore If-Match.
    call.check = [this](const HttpResponse& answer) {
      const auto range = answer.range();
      const auto total = range ? range->total : ParseCount(answer.header("content-length"));
      const bool is_other = version_.etag.empty()
                                ? Differ(version_.last_modified, answer.header("last-modified"))
                                : Differ(BareTag(version_.etag), BareTag(answer.header("etag")));
      const bool is_sized = range || answer.status != 206;
      if (is_other || (is_sized && total.value_or(size()) != size())) FailChanged();
    };
    return call;
  }

  void CheckAnswered(const HttpResponse& answer) const {
    if (answer.status == 412 || answer.status == 416) FailChanged();
    if (!answer.ok()) throw file_.explain(answer);
  }

  [[noreturn]] void FailChanged() const {
    Fail(ErrorKind::kIo, name(), "was replaced after it was opened; open it again");
  }

  RemoteFile file_;
  FileVersion version_;
  LiveRemoteSource counted_;
  ConnectionUser connections_;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, std::string> kept_;  // By offset.
  mutable std::deque<std::pair<int64_t, std::string>> blocks_;
};

}  // namespace

SourcePtr OpenRemote(RemoteFile file, FileVersion version) {
  return std::make_shared<RemoteSource>(std::move(file), std::move(version), "");
}

Call CallToOpen(const RemoteFile& file) {
  Call call = file.get("");
  call.prepare = [whole = std::move(call.prepare)] {
    HttpRequest request = whole();
    request.headers["range"] = fmt::format("bytes=0-{}", kBlockBytes - 1);
    return request;
  };
  call.most_body_bytes = kMostUnrangedBytes;
  call.check = [name = file.name](const HttpResponse& answer) {
    if (ParseCount(answer.header("content-length")).value_or(0) <= kMostUnrangedBytes) return;
    Fail(ErrorKind::kIo, name,
         "the server does not support ranges; serve it from one that does, or download it");
  };
  return call;
}

SourcePtr OpenRemote(RemoteFile file, const HttpResponse& answer) {
  // An empty file has no first byte.
  if (answer.status == 416) return OpenRemote(std::move(file), FileVersion());
  if (!answer.ok()) return nullptr;
  FileVersion version{std::ssize(answer.body), std::string(answer.header("etag")),
                      std::string(answer.header("last-modified"))};
  if (answer.status == 206) {
    const auto range = answer.range();
    if (!range || range->start != 0 || range->end != version.size) {
      Fail(ErrorKind::kIo, file.name,
           "the server was asked for its first bytes, but sends {} as {}", version.size,
           Quoted(answer.header("content-range")));
    }
    version.size = range->total;
  }
  return std::make_shared<RemoteSource>(std::move(file), std::move(version), answer.body);
}

}  // namespace tensorhaul::io
