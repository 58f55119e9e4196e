#include "exec/run_ahead.h"

#include <algorithm>
#include <chrono>

#include "base/fail.h"

namespace tensorhaul::exec {
namespace {

constexpr std::chrono::milliseconds kPollEvery(10);

void RunAsOneJob(Work work, const JobOptions& options) {
  int64_t bytes = 0;
  for (const Work::Item& item : work.items) bytes += item.bytes;
  Job job(options, bytes);
  work.batch.mapping_bytes = job.slab_budget();
  RunWork(work, job);
}

}  // namespace

RunAhead::RunAhead(Work work, size_t stages, size_t lead, const JobOptions& options)
    : work_(std::move(work)),
      lead_(lead),
      options_(options),
      polling_(options, 0),
      steps_left_(stages) {
  for (const Work::Item& item : work_.items) steps_left_.at(item.stage) += item.steps;
  work_.await_turn = [this](size_t stage, Job& job) { AwaitTurn(stage, job); };
  work_.count_done = [this](size_t stage, int64_t steps) { CountDone(stage, steps); };
  if (stages > 1) leader_.GrowTo(1);
}

RunAhead::~RunAhead() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  turn_came_.notify_all();
}

void RunAhead::Next() {
  std::unique_lock lock(mutex_);
  const size_t stage = asked_++;
  lock.unlock();
  turn_came_.notify_all();
  if (leader_.empty()) RunAlone(stage);
  polling_.Poll();
  while (!WaitAWhileFor(stage)) polling_.Poll();
}

bool RunAhead::WaitAWhileFor(size_t stage) {
  std::unique_lock lock(mutex_);
  const auto is_done = [&] { return steps_left_.at(stage) == 0; };
  stage_done_.wait_for(lock, kPollEvery, [&] { return is_done() || failure_; });
  if (!is_done() && failure_) std::rethrow_exception(failure_);
  return is_done();
}

void RunAhead::RunAll() {
  try {
    // The callback lets a step that waits for a network hear of the stop.
    const auto goes_on = [this](const Progress&) {
      const std::scoped_lock lock(mutex_);
      return !stopping_;
    };
    RunAsOneJob(
        work_,
        {.threads = options_.threads, .max_memory = options_.max_memory, .progress = goes_on});
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    stage_done_.notify_one();
  }
}

// There is nothing to run ahead of, or the process can have no more threads.
void RunAhead::RunAlone(size_t stage) {
  Work own = work_;
  for (Work::Item& item : own.items) {
    if (item.stage != stage) item.steps = item.bytes = 0;
  }
  RunAsOneJob(std::move(own), options_);
}

void RunAhead::AwaitTurn(size_t stage, Job& job) {
  const auto may_go = [&] { return stopping_ || stage < std::max<size_t>(asked_, 1) + lead_; };
  std::unique_lock lock(mutex_);
  // Another task may fail meanwhile, and then this one's turn never comes.
  while (!turn_came_.wait_for(lock, kPollEvery, may_go)) {
    lock.unlock();
    job.Poll();
    lock.lock();
  }
  if (stopping_) Fail(ErrorKind::kCancelled, "", "cancelled");
}

void RunAhead::CountDone(size_t stage, int64_t steps) {
  const std::scoped_lock lock(mutex_);
  steps_left_[stage] -= steps;
  if (steps_left_[stage] == 0) stage_done_.notify_one();
}

}  // namespace tensorhaul::exec
