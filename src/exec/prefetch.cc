#include "exec/prefetch.h"

namespace tensorhaul::exec {
namespace {

// Less is left to the kernel's own read-ahead.
constexpr int64_t kWorthFetching = int64_t{256} << 10;

// Waits for the last byte, and tells whether it had to.
bool EndIsCold(const plan::Extents& extents) {
  int64_t bytes = 0;
  for (const plan::Extent& extent : extents) bytes += extent.size;
  if (bytes < kWorthFetching) return false;
  const plan::Extent& last = extents.back();
  return last.source->IsCold(last.offset + last.size - 1);
}

}  // namespace

Prefetch PrefetchExtents(const std::function<plan::Extents(int64_t task)>& extents_of,
                         bool generous) {
  const auto fetch = [=](int64_t task) {
    const plan::Extents extents = extents_of(task);
    for (const plan::Extent& extent : extents) {
      extent.source->Prefetch(extent.offset, extent.size,
                              generous && extent.size >= kWorthFetching);
    }
    EndIsCold(extents);
  };
  return {.is_cold = [=](int64_t task) { return EndIsCold(extents_of(task)); }, .fetch = fetch};
}

}  // namespace tensorhaul::exec
