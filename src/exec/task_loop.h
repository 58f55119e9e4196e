#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "exec/job.h"
#include "io/batch.h"
#include "tensorhaul/sharding.h"

namespace tensorhaul::exec {

// What a step of any kind of work is lent while it runs.
struct StepContext {
  TileBuffers& buffers;
  io::Batch& batch;  // What the step's task reads.
  Job& job;          // For a long step to poll.
};

// What a job does: a list of items, such as tensors, each done in steps, such as its tiles. Any
// thread may run any step. Steps are counted and not listed, so this is small for a model of any
// size.
struct Work {
  struct Item {
    int64_t steps;
    int64_t bytes;  // Of all its steps together.
    // No task has steps of two stages. They may not decrease from one item to the next.
    size_t stage = 0;
  };

  std::vector<Item> items{};
  // Returns the bytes of progress that the step made.
  std::function<int64_t(size_t item, int64_t step, const StepContext&)> run{};
  // Appends what some steps will read. It may be left out if no step reads a file.
  std::function<void(size_t item, const Interval& steps, io::RangeList&)> add_ranges{};
  io::BatchOptions batch{};  // The job sets the size of its buffers.
  int64_t most_task_bytes = int64_t{2} << 20;
  // The share of the memory budget that may hold what has been fetched from a remote source.
  double fetched_share = 0.5;
  // If set, these bracket each task: one blocks until its stage may be worked on, and the other
  // hears of steps whose results any thread can now see.
  std::function<void(size_t stage, Job&)> await_turn{};
  std::function<void(size_t stage, int64_t steps)> count_done{};
};

// The one loop behind every load, write, scan and copy. It joins neighbouring steps into tasks of
// about equal size, fetches each task's bytes as one batch, runs the tasks in order on the job's
// threads, and counts their progress.
void RunWork(const Work& work, Job& job);

}  // namespace tensorhaul::exec
