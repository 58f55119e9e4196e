#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "io/source.h"
#include "io/spill_file.h"

namespace tensorhaul::formats::zip {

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
  io::SourcePtr Inflate(const io::Extent& stream, Compression compression, int64_t limit);

  // The same for contents of a known size, with no work until they are first read.
  io::SourcePtr InflateLater(const io::Extent& stream, Compression compression, int64_t size);

 private:
  std::mutex mutex_;
  int64_t memory_left_ = int64_t{8} << 20;
  io::SpillFile spill_;
};

}  // namespace tensorhaul::formats::zip
