#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace tensorhaul::io {

// A range of a source, used where it lies. Others may wait for it, so keep it for milliseconds
// only.
class MappedRange {
 public:
  virtual ~MappedRange() = default;

  // The byte at the offset that was asked for.
  virtual const std::byte* data() const = 0;
  // Whether someone waits to change the file, or has waited so long that the range is unsafe.
  virtual bool IsWantedBack() const = 0;
};

// What decides how a source's reads are best put together.
struct ReadCosts {
  // Reading through a gap of this size costs about as much as one more request.
  int64_t gap_bytes = 2048;
  // Every request waits, as for a network. A task's bytes are then fetched before it runs.
  bool has_latency = false;
  // It is behind a network, whose speed comes from many requests in flight.
  bool is_remote = false;
};

// Counts a remote source while it lives, so that jobs without any need not look for them.
class LiveRemoteSource {
 public:
  LiveRemoteSource();
  LiveRemoteSource(const LiveRemoteSource&) = delete;
  LiveRemoteSource& operator=(const LiveRemoteSource&) = delete;
  ~LiveRemoteSource();

  static bool AreAny();
};

class Source;

// Bytes of a source that follow one another.
struct Range {
  const Source* source = nullptr;
  int64_t offset = 0;
  int64_t size = 0;

  int64_t end() const { return offset + size; }
  bool Contains(const Range& inner) const {
    return source == inner.source && offset <= inner.offset && inner.end() <= end();
  }
};

// Bytes that can be read at any offset, by any number of threads at once.
class Source {
 public:
  virtual ~Source() = default;

  // What messages call it: usually the path as the user gave it.
  virtual const std::string& name() const = 0;
  virtual int64_t size() const = 0;

  // Fills all of `out` from `offset`, or throws and leaves `out` unspecified.
  virtual void ReadAt(int64_t offset, std::span<std::byte> out) const = 0;

  struct Request {
    int64_t offset;
    std::span<std::byte> out;
    const Source* other = nullptr;  // A remote source takes requests for the others too.
  };
  // Does ReadAt for each, in any order. A source that can have several in flight overrides it.
  virtual void ReadBatch(std::span<const Request> requests) const;
  // For a remote source: fetches small ranges, of it or of other remote ones, all at once, and
  // keeps them for the reads to come.
  virtual void Preload(std::span<const Range> /*ranges*/) const {}
  virtual ReadCosts costs() const { return {}; }

  // The bytes themselves if they lie in memory, else null.
  virtual const std::byte* memory() const { return nullptr; }

  // A range in place, if that is faster than ReadAt; else null.
  virtual std::unique_ptr<MappedRange> Map(int64_t /*offset*/, int64_t /*length*/) const {
    return nullptr;
  }

  // Throws if the bytes may have changed since the source was opened.
  virtual void CheckUnchanged() const {}

  // Reads the byte at `offset`, and tells whether that had to wait for a disk or a network.
  virtual bool IsCold(int64_t /*offset*/) const { return false; }
  // Starts to bring a range into memory. Only a hint: ReadAt reports what is wrong. With
  // `generous`, a few megabytes around it may be fetched too, which is faster.
  virtual void Prefetch(int64_t /*offset*/, int64_t /*length*/, bool /*generous*/) const {}

  // Checks the range before it allocates.
  std::string ReadString(int64_t offset, int64_t length) const;
  // All of a source that is expected to be small; a larger one than `limit` is an error.
  std::string ReadAll(int64_t limit) const;

 protected:
  // Throws kTruncated unless the range lies within size().
  void CheckRange(int64_t offset, int64_t length) const;
};

using SourcePtr = std::shared_ptr<const Source>;

// `bytes` must stay valid as long as the source, which `owner` may see to.
SourcePtr WrapMemory(std::span<const std::byte> bytes, std::string name,
                     std::shared_ptr<const void> owner = {});

// A run of a source's bytes.
struct Extent {
  SourcePtr source{};
  int64_t offset = 0;
  int64_t size = 0;

  static Extent Whole(const SourcePtr& source) { return {source, 0, source->size()}; }
  // Throws kTruncated unless the part lies within this.
  Extent Part(int64_t start, int64_t length) const;
  std::string Read() const { return source->ReadString(offset, size); }
};

bool SameBytes(const Extent& a, const Extent& b);

inline std::span<const std::byte> AsBytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace tensorhaul::io
