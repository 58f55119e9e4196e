#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>
#include <tuple>
#include <vector>

#include "base/memory.h"
#include "decode/workspace.h"
#include "tensorhaul/job.h"

namespace tensorhaul::exec {

// For the tiles of computed matrices.
struct SumBuffers {
  Scratch rounded_base;
  Scratch sums;
  Scratch left;
  Scratch right;
  // The matrix, first column and width of what `right` holds. The next tile mostly has the same.
  std::tuple<const void*, int64_t, int64_t> right_holds{};
};

// One thread's working memory. Each buffer has one user, so that the stages can nest.
struct TileBuffers {
  Scratch fetched;  // Bytes as they lie in a file.
  Scratch codes;
  Scratch scales;  // With the zero points, and all else that goes with them.
  Scratch group_index;
  decode::Workspace workspace;
  SumBuffers sum;
  Scratch slab;  // For the caller of a read; at most Job::slab_budget() bytes.
};

// How to bring in what a task will read, ahead of running it. Any thread may call these.
struct Prefetch {
  std::function<bool(int64_t task)> is_cold{};
  std::function<void(int64_t task)> fetch{};
  // If set, blocks until the task may run. It has been fetched by then, but holds no buffers.
  std::function<void(int64_t task)> await_turn{};
  int64_t reads_in_flight = 0;  // If 0, as many as suit a disk.
};

// The threads, budget, progress and cancellation of one call.
class Job {
 public:
  // `total_bytes` is what the progress counts up to, and keeps small jobs on one thread. Work that
  // the progress does not show earns threads as if it moved `unseen_bytes`.
  Job(const JobOptions& options, int64_t total_bytes, int64_t unseen_bytes = 0);

  // Runs task(0) ... task(count - 1), starting them in order, in the default floating-point
  // environment. The first exception stops the rest, and is rethrown once none is running.
  // Once a task is cold, each is fetched first, and more threads join to keep the disk busy; still
  // no more than threads() tasks run at once.
  void ParallelFor(int64_t count, const std::function<void(int64_t, TileBuffers&)>& task,
                   const Prefetch& prefetch = {});

  void AddProgress(int64_t bytes) { done_bytes_.fetch_add(bytes, std::memory_order_relaxed); }

  // Calls the progress callback if it is due and this is the thread that made the job. Tasks that
  // run long should call it. Throws if the job is to stop.
  void Poll();
  // Calls the progress callback now: the last chance to cancel before something is published.
  void Report();
  // Only for the thread that made the job.
  void Warn(const std::string& message) const {
    if (options_.warn) options_.warn(message);
  }

  int64_t max_memory() const { return options_.max_memory; }
  int threads() const { return static_cast<int>(buffers_.size()); }
  // The bytes that each thread may hold besides its tiles.
  int64_t slab_budget() const { return slab_budget_; }
  // The bytes that each task which has been fetched may hold: together, half of the budget.
  int64_t fetch_budget() const;

 private:
  JobOptions options_;
  int64_t total_bytes_;
  int64_t slab_budget_;
  std::vector<TileBuffers> buffers_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point last_report_ = std::chrono::steady_clock::now();
  std::atomic<int64_t> done_bytes_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> cold_ = false;
};

}  // namespace tensorhaul::exec
