#include "exec/remote_pace.h"

#include <algorithm>

#include "io/remote_settings.h"

namespace tensorhaul::exec {

std::optional<Pace> RemotePace(const Work& work, const Job& job) {
  constexpr int64_t kLeastRequestBytes = int64_t{1} << 20;
  constexpr int64_t kMostRequestBytes = int64_t{8} << 20;
  if (!work.add_ranges || !io::LiveRemoteSource::AreAny()) return std::nullopt;
  Pace pace{work.items};
  int64_t total = 0;
  int64_t largest_step = 0;
  for (size_t i = 0; i < work.items.size(); ++i) {
    Work::Item& item = pace.items[i];
    io::RangeList ranges;
    if (item.steps > 0) work.add_ranges(i, {0, 1}, ranges);
    if (const int64_t fetched = io::RemoteBytes(ranges); fetched > 0) {
      largest_step = std::max(largest_step, fetched);
      item.bytes = fetched * item.steps;
    }
    total += item.bytes;
  }
  if (largest_step == 0) return std::nullopt;
  const auto memory =
      static_cast<int64_t>(work.fetched_share * static_cast<double>(job.max_memory()));
  // A step that does not fit its buffer would be fetched only as it runs.
  const int64_t least_buffer = std::max(kLeastRequestBytes, largest_step + (largest_step / 8));
  pace.reads_in_flight = std::clamp<int64_t>(memory / least_buffer, 1, io::RequestsInFlight());
  pace.buffer_bytes = memory / pace.reads_in_flight;
  // The rest of the buffer is for the gaps between the steps' ranges.
  pace.task_bytes = std::min({std::max(2 * total / pace.reads_in_flight, kLeastRequestBytes),
                              pace.buffer_bytes / 16 * 15, kMostRequestBytes});
  return pace;
}

}  // namespace tensorhaul::exec
