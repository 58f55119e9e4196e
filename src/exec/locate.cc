#include "exec/locate.h"

#include <algorithm>
#include <tuple>

#include "exec/task_loop.h"
#include "io/remote_settings.h"
#include "plan/read_plan.h"
#include "tensorhaul/error.h"

namespace tensorhaul::exec {

void ChunkFinder::Add(const StoredTensor& tensor) { plan::AddUnlocated(chunks_, tensor); }

void ChunkFinder::Add(const views::LogicalTensor& tensor, const Selection& selection) {
  plan::AddUnlocated(chunks_, tensor, selection);
}

void ChunkFinder::AddForRead(const views::LogicalTensor& tensor, const Selection& selection) {
  plan::AddUnlocatedOfRead(chunks_, tensor, selection);
}

void ChunkFinder::Locate(const JobOptions& options) {
  // Reading and parsing a header takes about as long as copying this much.
  constexpr int64_t kHeaderCost = int64_t{32} << 10;
  if (chunks_.empty()) return;
  std::ranges::sort(chunks_, {}, [](const Chunk* chunk) {
    return std::tuple(chunk->source.get(), chunk->locator->position(), chunk->locator.get());
  });
  chunks_.erase(std::ranges::unique(chunks_, {}, &Chunk::locator).begin(), chunks_.end());
  const int64_t count = std::ssize(chunks_);
  Work work{.items = {{count, count * kHeaderCost}},
            .batch = {.buffers_all = true, .most_gap_bytes = kHeaderCost}};
  work.add_ranges = [&](size_t, const Interval& steps, io::RangeList& ranges) {
    for (const Chunk* chunk : std::span(chunks_).subspan(steps.start, steps.size())) {
      chunk->locator->AddRanges(*chunk, ranges);
    }
  };
  work.run = [&](size_t, int64_t i, const StepContext& context) {
    chunks_[i]->locator->Prepare(*chunks_[i], context.batch);
    return int64_t{0};
  };
  Job job(options, 0, count * kHeaderCost);
  RunWork(work, job);
}

void ReadHeaders(int64_t count, const std::function<void(int64_t)>& read, const JobOptions& options,
                 bool are_remote) {
  // Each file then earns a thread.
  constexpr int64_t kFileCost = kHugePage;
  if (count == 0) return;
  std::vector<std::exception_ptr> failures(count);
  std::atomic<int64_t> first_failed = count;
  const auto read_one = [&](int64_t i) {
    try {
      if (i < first_failed) read(i);
    } catch (const Error&) {
      failures[i] = std::current_exception();
      first_failed = std::min<int64_t>(first_failed, i);
    }
  };
  Job job(options, 0, (count - 1) * kFileCost);
  if (are_remote) {
    // It is all waiting, so it is done in place of the fetching.
    job.ParallelFor(count, [](int64_t, TileBuffers&) {},
                    {.is_cold = [](int64_t) { return true; },
                     .fetch = read_one,
                     .reads_in_flight = io::RequestsInFlight()});
  } else {
    job.ParallelFor(count, [&](int64_t i, TileBuffers&) { read_one(i); });
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace tensorhaul::exec
