#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "exec/job.h"
#include "exec/mapped_range_cache.h"
#include "plan/extents.h"

namespace tensorhaul::exec {

// What a step of any kind of work is lent while it runs.
struct StepContext {
  TileBuffers& buffers;
  MappedRangeCache& mapped_ranges;
};

// What a job does: a list of items, such as tensors, each done in steps, such as its tiles. Any
// thread may run any step. Steps are counted and not listed, so this is small for a model of any
// size.
struct Work {
  struct Item {
    int64_t steps;
    int64_t bytes;  // Of all its steps together.
  };

  std::vector<Item> items{};
  // Returns the bytes of progress that the step made.
  std::function<int64_t(size_t item, int64_t step, const StepContext&)> run{};
  // Appends what a step will read. It may be left out if no step reads a file.
  std::function<void(size_t item, int64_t step, plan::Extents&)> add_extents{};
  // The job reads most of its files, so that what lies around an extent is wanted too.
  bool reads_around = true;
  int64_t most_task_bytes = int64_t{2} << 20;
};

// The one loop behind every load, write, scan and copy. It joins neighbouring steps into tasks of
// about equal size, brings in cold bytes ahead of each task, runs the tasks in order on the job's
// threads, and counts their progress.
void RunWork(const Work& work, Job& job);

}  // namespace tensorhaul::exec
