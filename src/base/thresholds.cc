#include "base/thresholds.h"

#include <atomic>

#include "tensorhaul/internal/testing.h"

namespace tensorhaul {
namespace {

constexpr Thresholds kUsual;
constexpr Thresholds kLowest{.bytes_per_thread = 1,
                             .prefetch_bytes = 1,
                             .mapping_bytes = 1,
                             .maps_small_pages = true,
                             .non_temporal_bytes = 1,
                             .round_bytes = 1024};
std::atomic<const Thresholds*> current = &kUsual;

}  // namespace

const Thresholds& CurrentThresholds() { return *current.load(std::memory_order_relaxed); }

void internal::TreatAllJobsAsLarge(bool enabled) { current = enabled ? &kLowest : &kUsual; }

}  // namespace tensorhaul
