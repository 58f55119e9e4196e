#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/source.h"

namespace tensorhaul::io {

// Bytes that were read from a source at `offset`.
struct Buffered {
  int64_t offset = 0;
  std::string bytes{};
};

// The same bytes as `source`, but a read that lies within one of the buffers costs no request. It
// lets a parser make many small reads where a few large ones were foreseen.
SourcePtr WithBuffers(SourcePtr source, std::vector<Buffered> buffers);

}  // namespace tensorhaul::io
