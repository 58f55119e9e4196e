#include "exec/task_loop.h"

#include <algorithm>
#include <utility>

#include "base/thresholds.h"
#include "kernels/kernels.h"

namespace tensorhaul::exec {
namespace {

// Less is left to the kernel's own read-ahead.
constexpr int64_t kWorthFetching = int64_t{256} << 10;
// A task that has done this much looks whether the job is to stop.
constexpr int64_t kLongTask = int64_t{16} << 20;

// Several tasks for each thread, but large ones, so that two rarely fault on the same huge page.
int64_t TaskBytes(int64_t total, int64_t threads, int64_t most) {
  // An expanded tensor can be far larger than any file.
  constexpr int64_t kMostTasks = int64_t{1} << 20;
  const int64_t share = CeilDiv(total, threads);
  return std::max(std::min(share, std::clamp(share / 4, kHugePage, most)),
                  1 + (total / kMostTasks));
}

// Cuts the steps, in order, into tasks. Small items share a task.
class Tasks {
 public:
  Tasks(const std::vector<Work::Item>& items, int64_t task_bytes) : items_(items) {
    int64_t room = 0;
    for (size_t i = 0; i < items.size(); ++i) {
      const auto [steps, bytes] = items[i];
      for (int64_t step = 0; step < steps;) {
        if (room <= 0) {
          starts_.push_back({i, step});
          room = task_bytes;
        }
        const int64_t step_bytes = std::max<int64_t>(CeilDiv(bytes, steps), 1);
        const int64_t taken = std::min(steps - step, CeilDiv(room, step_bytes));
        step += taken;
        room -= taken * step_bytes;
      }
    }
    starts_.push_back({items.size(), 0});
  }

  int64_t count() const { return std::ssize(starts_) - 1; }

  // Calls visit(item, step) for each step of a task.
  template <typename Visit>
  void ForEachStep(int64_t task, const Visit& visit) const {
    const Position end = starts_[task + 1];
    for (Position at = starts_[task]; at < end; at = {at.item + 1, 0}) {
      const int64_t stop = at.item == end.item ? end.step : items_[at.item].steps;
      for (; at.step < stop; ++at.step) visit(at.item, at.step);
    }
  }

 private:
  struct Position {
    size_t item;
    int64_t step;
    auto operator<=>(const Position&) const = default;
  };

  const std::vector<Work::Item>& items_;
  std::vector<Position> starts_;
};

// Waits for the last byte, and tells whether it had to.
bool EndIsCold(const plan::Extents& extents) {
  int64_t bytes = 0;
  for (const plan::Extent& extent : extents) bytes += extent.size;
  if (bytes < kWorthFetching) return false;
  const plan::Extent& last = extents.back();
  return last.source->IsCold(last.offset + last.size - 1);
}

void Fetch(const plan::Extents& extents, bool reads_around) {
  for (const plan::Extent& extent : extents) {
    extent.source->Prefetch(extent.offset, extent.size,
                            reads_around && extent.size >= kWorthFetching);
  }
  EndIsCold(extents);
}

}  // namespace

void RunWork(const Work& work, Job& job) {
  int64_t total = 0;
  for (const Work::Item& item : work.items) total += item.bytes;
  const Tasks tasks(work.items, TaskBytes(total, job.threads(), work.most_task_bytes));
  const bool locates = work.add_extents && total >= CurrentThresholds().prefetch_bytes;
  const auto extents_of = [&](int64_t task) {
    plan::Extents extents;
    if (!locates) return extents;
    tasks.ForEachStep(task,
                      [&](size_t item, int64_t step) { work.add_extents(item, step, extents); });
    return extents;
  };
  const auto run = [&](int64_t task, TileBuffers& buffers) {
    MappedRangeCache mapped_ranges([&] { return extents_of(task); }, job.slab_budget());
    int64_t done = 0;
    tasks.ForEachStep(task, [&](size_t item, int64_t step) {
      done += work.run(item, step, {buffers, mapped_ranges});
      if (done < kLongTask) return;
      job.AddProgress(std::exchange(done, 0));
      job.Poll();
    });
    // Stores that bypassed the cache must be seen by whoever gets the result.
    kernels::BestKernels().fence();
    job.AddProgress(done);
  };
  const Prefetch prefetch{
      .is_cold = [&](int64_t task) { return EndIsCold(extents_of(task)); },
      .fetch = [&](int64_t task) { Fetch(extents_of(task), work.reads_around); }};
  job.ParallelFor(tasks.count(), run, locates ? prefetch : Prefetch());
}

}  // namespace tensorhaul::exec
