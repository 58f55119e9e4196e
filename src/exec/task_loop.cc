#include "exec/task_loop.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "base/dims.h"
#include "exec/remote_pace.h"
#include "kernels/kernels.h"

namespace tensorhaul::exec {
namespace {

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

// Cuts the steps, in order, into tasks. Small items share a task. With `is_a_limit`, only a single
// step may be larger than `task_bytes`.
class Tasks {
 public:
  Tasks(const std::vector<Work::Item>& items, int64_t task_bytes, bool is_a_limit) : items_(items) {
    int64_t room = 0;
    for (size_t i = 0; i < items.size(); ++i) {
      const auto [steps, bytes, stage] = items[i];
      if (i > 0 && stage != items[i - 1].stage) room = 0;
      for (int64_t step = 0; step < steps;) {
        const int64_t step_bytes = std::max<int64_t>(CeilDiv(bytes, steps), 1);
        if (room < (is_a_limit ? step_bytes : 1)) {
          starts_.push_back({i, step});
          room = task_bytes;
        }
        const int64_t fitting = is_a_limit ? room / step_bytes : CeilDiv(room, step_bytes);
        const int64_t taken = std::clamp<int64_t>(fitting, 1, steps - step);
        step += taken;
        room -= taken * step_bytes;
      }
    }
    starts_.push_back({items.size(), 0});
  }

  int64_t count() const { return std::ssize(starts_) - 1; }
  size_t StageOf(int64_t task) const { return items_[starts_[task].item].stage; }

  // Calls visit(item, steps) for each item that a task has steps of.
  template <typename Visit>
  void ForEachItem(int64_t task, const Visit& visit) const {
    const Position end = starts_[task + 1];
    for (Position at = starts_[task]; at < end; at = {at.item + 1, 0}) {
      const int64_t stop = at.item == end.item ? end.step : items_[at.item].steps;
      if (at.step < stop) visit(at.item, Interval{at.step, stop});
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

}  // namespace

void RunWork(const Work& work, Job& job) {
  int64_t total = 0;
  for (const Work::Item& item : work.items) total += item.bytes;
  const std::optional<Pace> remote = RemotePace(work, job);
  const Tasks tasks =
      remote ? Tasks(remote->items, remote->task_bytes, true)
             : Tasks(work.items, TaskBytes(total, job.threads(), work.most_task_bytes), false);
  io::BatchOptions options = work.batch;
  options.buffer_bytes = remote ? remote->buffer_bytes : job.fetch_budget();
  // One thread fetches and runs a task, and only then does the task have a batch.
  std::vector<std::unique_ptr<io::Batch>> batches(tasks.count());
  ScratchPool spare;
  const auto batch_of = [&](int64_t task) -> std::unique_ptr<io::Batch>& {
    if (batches[task] != nullptr) return batches[task];
    io::RangeList ranges;
    tasks.ForEachItem(task, [&](size_t item, const Interval& steps) {
      if (work.add_ranges) work.add_ranges(item, steps, ranges);
    });
    // A remote task's buffer has its full size at once, so that it never has to grow.
    Scratch memory = remote ? spare.Take() : Scratch();
    if (remote) memory.Get(options.buffer_bytes);
    return batches[task] =
               std::make_unique<io::Batch>(std::move(ranges), options, std::move(memory));
  };
  const auto run = [&](int64_t task, TileBuffers& buffers) {
    const std::unique_ptr<io::Batch> batch = std::move(batch_of(task));
    int64_t done = 0;
    int64_t step_count = 0;
    tasks.ForEachItem(task, [&](size_t item, const Interval& steps) {
      step_count += steps.size();
      for (int64_t step = steps.start; step < steps.stop; ++step) {
        done += work.run(item, step, {buffers, *batch, job});
        if (done < kLongTask) continue;
        job.AddProgress(std::exchange(done, 0));
        job.Poll();
      }
    });
    if (remote) spare.GiveBack(std::move(*batch).TakeMemory());
    // Stores that bypassed the cache must be seen by whoever gets the result.
    kernels::BestKernels().fence();
    job.AddProgress(done);
    if (work.count_done) work.count_done(tasks.StageOf(task), step_count);
  };
  const auto await_turn = [&](int64_t task) {
    if (work.await_turn) work.await_turn(tasks.StageOf(task), job);
  };
  job.ParallelFor(tasks.count(), run,
                  {.is_cold = [&](int64_t task) { return batch_of(task)->IsCold(); },
                   .fetch = [&](int64_t task) { batch_of(task)->Fetch(); },
                   .await_turn = await_turn,
                   .reads_in_flight = remote ? remote->reads_in_flight : 0});
}

}  // namespace tensorhaul::exec
