#pragma once

#include <cstdint>
#include <functional>

namespace tensorhaul::formats {

// Calls read(0) ... read(count - 1), each of which reads one file's header, and maybe several at
// once. If some fail, it throws the error of the first of those. The caller of a format supplies
// it, so that formats need not know of threads.
using HeaderLoop = std::function<void(int64_t count, const std::function<void(int64_t)>& read)>;

}  // namespace tensorhaul::formats
