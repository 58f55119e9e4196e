#include "exec/scan.h"

#include <algorithm>

#include "exec/locate.h"
#include "exec/reader.h"
#include "exec/task_loop.h"
#include "plan/byte_ranges.h"
#include "plan/tiling.h"

namespace tensorhaul::exec {

void Scan(std::span<const Readings> groups, IntegrityCheck& integrity, const JobOptions& options,
          const ScanVisitor& visit) {
  constexpr int64_t kLine = 64;
  Dims widths;  // Of one element of each reading together.
  int64_t total = 0;
  ChunkFinder chunks;
  for (const Readings& group : groups) {
    int64_t& width = widths.emplace_back(0);
    for (const Reading& reading : group) {
      width += ElementSize(reading.dtype);
      chunks.Add(*reading.tensor);
    }
    total += ElementCount(group[0].tensor->shape) * width;
  }
  chunks.Locate(options);
  Job job(options, total);
  std::vector<plan::Slabs> slabs;
  Work work;
  for (size_t g = 0; g < groups.size(); ++g) {
    int64_t bytes = 0;
    job.Poll();
    for (const Reading& reading : groups[g]) {
      integrity.Expect(*reading.tensor, &job);
      bytes = std::max(bytes, plan::GoodSlabBytes(*reading.tensor, job.slab_budget()));
    }
    slabs.emplace_back(groups[g][0].tensor->shape, bytes / widths[g]);
    work.items.push_back(
        {slabs.back().count(), ElementCount(groups[g][0].tensor->shape) * widths[g]});
  }
  work.add_ranges = [&](size_t g, const Interval& steps, io::RangeList& ranges) {
    for (const Reading& reading : groups[g]) {
      for (int64_t step = steps.start; step < steps.stop; ++step) {
        plan::AddRanges(ranges, *reading.tensor, slabs[g].At(step));
      }
    }
  };
  work.run = [&](size_t g, int64_t step, const StepContext& context) {
    const Box slab = slabs[g].At(step);
    const int64_t count = ElementCount(slab.shape);
    std::byte* buffer =
        context.buffers.slab.Get((count * widths[g]) + (kLine * std::ssize(groups[g])));
    std::vector<std::span<const std::byte>> runs;
    for (const Reading& reading : groups[g]) {
      runs.push_back(ReadBox(*reading.tensor, slab, reading.dtype, buffer, context, integrity));
      buffer += CeilDiv(std::ssize(runs.back()), kLine) * kLine;
    }
    visit(g, runs);
    return count * widths[g];
  };
  RunWork(work, job);
  integrity.Finish(job);
}

}  // namespace tensorhaul::exec
