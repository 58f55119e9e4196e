#include "exec/scan.h"

#include <algorithm>
#include <iterator>

#include "exec/prefetch.h"
#include "exec/reader.h"
#include "exec/task_ranges.h"
#include "plan/tiling.h"

namespace tensorhaul::exec {

void Scan(std::span<const Readings> groups, IntegrityCheck& integrity, const JobOptions& options,
          const ScanVisitor& visit) {
  constexpr int64_t kLine = 64;
  Dims widths;  // Of one element of each reading together.
  int64_t total = 0;
  for (const Readings& group : groups) {
    int64_t& width = widths.emplace_back(0);
    for (const Reading& reading : group) width += ElementSize(reading.dtype);
    total += ElementCount(group[0].tensor->shape) * width;
  }
  Job job(options, total);
  std::vector<plan::Slabs> slabs;
  TaskRanges tasks;
  for (size_t g = 0; g < groups.size(); ++g) {
    int64_t bytes = 0;
    for (const Reading& reading : groups[g]) {
      bytes = std::max(bytes, plan::GoodSlabBytes(*reading.tensor, job.slab_budget()));
    }
    slabs.emplace_back(groups[g][0].tensor->shape, bytes / widths[g]);
    tasks.AddOwner(slabs.back().count());
  }
  const auto locate = [&](int64_t task) {
    const auto [g, slab] = tasks.Locate(task);
    return std::pair(g, slabs[g].At(slab));
  };
  const auto extents_of = [&](int64_t task) {
    const auto [g, slab] = locate(task);
    plan::Extents extents;
    for (const Reading& reading : groups[g]) {
      std::ranges::copy(plan::ExtentsOf(*reading.tensor, slab), std::back_inserter(extents));
    }
    return extents;
  };
  const auto run = [&](int64_t task, TileBuffers& buffers) {
    const auto [g, slab] = locate(task);
    const int64_t count = ElementCount(slab.shape);
    std::byte* buffer = buffers.slab.Get((count * widths[g]) + (kLine * std::ssize(groups[g])));
    std::vector<std::span<const std::byte>> runs;
    for (const Reading& reading : groups[g]) {
      runs.push_back(ReadBox(*reading.tensor, slab, reading.dtype, buffer, buffers, integrity));
      buffer += CeilDiv(std::ssize(runs.back()), kLine) * kLine;
    }
    visit(g, runs);
    job.AddProgress(count * widths[g]);
  };
  job.ParallelFor(tasks.count(), run, PrefetchExtents(extents_of, true));
  integrity.Finish(job);
}

}  // namespace tensorhaul::exec
