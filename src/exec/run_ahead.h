#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "exec/task_loop.h"
#include "exec/thread_pool.h"

namespace tensorhaul::exec {

// Runs work as one job on other threads, a bounded way ahead of a consumer that takes its stages
// in order. It sets the work's hooks for stages, and lets it map as much as a slab may take.
class RunAhead {
 public:
  // Stage s starts only once the consumer has asked for stage s - `lead`. The callbacks of
  // `options` are called by Next alone.
  RunAhead(Work work, size_t stages, size_t lead, const JobOptions& options);
  RunAhead(const RunAhead&) = delete;
  RunAhead& operator=(const RunAhead&) = delete;
  // Stops the work, and waits for the steps that are running.
  ~RunAhead();

  // Returns once the next stage is complete, or throws what stopped the job before that.
  void Next();

 private:
  bool WaitAWhileFor(size_t stage);
  void RunAll();
  void RunAlone(size_t stage);
  void AwaitTurn(size_t stage, Job& job);
  void CountDone(size_t stage, int64_t steps);

  Work work_;
  size_t lead_;
  JobOptions options_;
  Job polling_;

  std::mutex mutex_;
  std::condition_variable turn_came_;
  std::condition_variable stage_done_;
  std::vector<int64_t> steps_left_;  // For each stage.
  size_t asked_ = 0;                 // How often Next has been called.
  bool stopping_ = false;
  std::exception_ptr failure_;
  // Last, since its thread uses the others.
  Helpers leader_{[this] { RunAll(); }};
};

}  // namespace tensorhaul::exec
