#pragma once

#include <cstdint>

namespace tensorhaul {

// The sizes at which a job changes its method. They decide its speed, and never its result.
struct Thresholds {
  int64_t bytes_per_thread = int64_t{512} << 10;
  // A task that reads less of a local file leaves it to the kernel's own read-ahead.
  int64_t prefetch_bytes = int64_t{256} << 10;
  // Unmapping interrupts every other thread, so a mapped range must be long to pay.
  int64_t mapping_bytes = int64_t{3} << 20;
  // Pages smaller than huge ones cost more to map than pread costs to copy.
  bool maps_small_pages = false;
  // A larger output would not stay in the cache anyway, so its stores bypass it.
  int64_t non_temporal_bytes = int64_t{8} << 20;
  // What a rank of a save sends, and what it receives, before it writes.
  int64_t round_bytes = int64_t{16} << 20;
};

const Thresholds& CurrentThresholds();

}  // namespace tensorhaul
