#pragma once

#include <cstdint>
#include <memory>

#include "io/source.h"

namespace tensorhaul::io {

// Maps a range of a file from the page cache. Touching a mapping beyond the end of its file raises
// SIGBUS, so the result holds a read lease: whoever would write to the file or truncate it waits
// until the mapping is gone.
//
// Null unless that is safe, and faster than pread: the file must be ours, not open for writing, and
// cached in huge pages. What else goes wrong is left for a read to report.
std::unique_ptr<MappedRange> MapUnderLease(int fd, int64_t offset, int64_t length);

}  // namespace tensorhaul::io
