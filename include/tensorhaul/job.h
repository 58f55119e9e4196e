#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "tensorhaul/export.h"

namespace tensorhaul {

struct Progress {
  int64_t done_bytes = 0;
  int64_t total_bytes = 0;
};

// What one call may use. No thread works for it once it has returned or thrown.
struct JobOptions {
  // 0 means the CPUs that this process may use, within its cgroup's quota, up to 16.
  int threads = 0;
  // Bounds the working memory, beyond destinations and the list of tensors. At least 4 MB.
  int64_t max_memory = 256'000'000;
  // Called about 20 times a second, on the calling thread. Return false to stop with kCancelled.
  // What it throws stops the job too, and reaches the caller. Both counts are 0 during planning.
  std::function<bool(const Progress&)> progress{};
  // Told, on the calling thread, what a read would not otherwise show: that a cast overflowed.
  // Writes put this among their result's warnings instead.
  std::function<void(const std::string&)> warn{};
};

// "5GB" is 5 * 10^9 bytes and "5GiB" is 5 * 2^30. Takes fractions, any case and plain numbers.
TENSORHAUL_API int64_t ParseSize(std::string_view text);

// For people, in decimal units: "1.25 GB".
TENSORHAUL_API std::string FormatSize(int64_t bytes);

}  // namespace tensorhaul
