#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "io/local/syscalls.h"
#include "io/source.h"

namespace tensorhaul::formats::zip {

// A run of a source's bytes.
struct Extent {
  io::SourcePtr source{};
  int64_t offset = 0;
  int64_t size = 0;

  static Extent Whole(const io::SourcePtr& source) { return {source, 0, source->size()}; }
  // Throws kTruncated unless the part lies within this.
  Extent Part(int64_t start, int64_t length) const;
  std::string Read() const { return source->ReadString(offset, size); }
};

bool SameBytes(const Extent& a, const Extent& b);

// How many times its size a compressed pickle may grow, beyond a fixed allowance. Parsing takes
// memory in proportion to the result.
inline constexpr int64_t kMaxPickleRatio = 100;

enum class Compression { kDeflate, kZstd };

// Gives random access to compressed streams in bounded memory: once a few megabytes are taken,
// their contents go to one unnamed file in the temporary folder. One serves a whole checkpoint,
// from any number of threads.
class Inflater : public std::enable_shared_from_this<Inflater> {
 public:
  // The stream's contents, which may not exceed `limit` bytes.
  io::SourcePtr Inflate(const Extent& stream, Compression compression, int64_t limit);

  // The same for contents of a known size, with no work until they are first read.
  io::SourcePtr InflateLater(const Extent& stream, Compression compression, int64_t size);

 private:
  void Spill(std::string_view bytes, const std::string& name);

  std::mutex mutex_;
  int64_t memory_left_ = int64_t{8} << 20;
  std::shared_ptr<const io::Descriptor> file_;
  int64_t file_size_ = 0;
  pid_t file_owner_ = 0;
};

}  // namespace tensorhaul::formats::zip
