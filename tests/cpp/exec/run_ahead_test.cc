#include "exec/run_ahead.h"

#include <atomic>
#include <thread>

#include "base/fail.h"
#include "io/source.h"
#include "support/helpers.h"

namespace tensorhaul::exec {
namespace {

using namespace std::chrono_literals;
using testing::FailsWith;

constexpr int64_t kStepsInStage = 3;

// Each step is a task of its own, and calls `visit` with its stage.
Work StagedWork(size_t stages, std::function<void(size_t)> visit) {
  Work work;
  for (size_t stage = 0; stage < stages; ++stage) {
    work.items.push_back({kStepsInStage, kStepsInStage * work.most_task_bytes, stage});
  }
  work.run = [visit = std::move(visit)](size_t item, int64_t, const StepContext&) {
    visit(item);
    return 0;
  };
  return work;
}

// Its tasks count as cold, so that more threads fetch them than may run them.
class UnevenlySlowSource final : public io::Source {
 public:
  const std::string& name() const override { return name_; }
  int64_t size() const override { return 1; }
  io::ReadCosts costs() const override { return {.has_latency = true}; }
  void ReadAt(int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    std::this_thread::sleep_for(1ms * (++reads_ % 3));
  }

 private:
  std::string name_;
  mutable std::atomic<int> reads_ = 0;
};

TEST(RunAhead, WorkersGetAsFarAsTheLeadAndNoFurther) {
  constexpr size_t kStages = 12;
  constexpr size_t kLead = 2;
  const UnevenlySlowSource source;
  for (const int threads : {1, 4}) {
    std::vector<std::atomic<int64_t>> done(kStages);
    Work work = StagedWork(kStages, [&](size_t stage) { ++done[stage]; });
    work.add_ranges = [&](size_t, const Interval&, io::RangeList& ranges) {
      ranges.push_back({{&source, 0, 1}});
    };
    RunAhead running(std::move(work), kStages, kLead, {.threads = threads});
    for (size_t stage = 0; stage + kLead + 1 < kStages; ++stage) {
      running.Next();
      EXPECT_EQ(done[stage], kStepsInStage);
      while (done[stage + kLead] < kStepsInStage) std::this_thread::yield();
      std::this_thread::sleep_for(5ms);
      EXPECT_EQ(done[stage + kLead + 1], 0);
    }
  }
}

TEST(RunAhead, AFailureComesNoLaterThanItsStage) {
  const auto fail_in_fourth = [](size_t stage) {
    if (stage == 3) Fail(ErrorKind::kCorrupt, "", "broken");
  };
  RunAhead running(StagedWork(50, fail_in_fourth), 50, 1, {.threads = 4});
  running.Next();
  running.Next();
  const auto take_two = [&] {
    running.Next();
    running.Next();
  };
  EXPECT_THAT(take_two, FailsWith(ErrorKind::kCorrupt, "broken"));
}

TEST(RunAhead, ACancelledConsumerLeavesNothingRunning) {
  std::atomic<int> inside = 0;
  std::atomic<int> begun = 0;
  const auto slow = [&](size_t) {
    ++inside;
    ++begun;
    std::this_thread::sleep_for(200ms);
    --inside;
  };
  const auto consume = [&] {
    const JobOptions job{.threads = 2, .progress = [](const Progress&) { return false; }};
    RunAhead(StagedWork(100, slow), 100, 50, job).Next();
  };
  EXPECT_THAT(consume, FailsWith(ErrorKind::kCancelled, "cancelled"));
  EXPECT_EQ(inside, 0);
  EXPECT_LT(begun, 20);
}

TEST(RunAhead, OneStageRunsOnTheCallersThread) {
  std::vector<std::thread::id> seen;
  const auto note = [&](size_t) { seen.push_back(std::this_thread::get_id()); };
  RunAhead(StagedWork(1, note), 1, 0, {.threads = 1}).Next();
  EXPECT_EQ(seen, std::vector(kStepsInStage, std::this_thread::get_id()));
}

}  // namespace
}  // namespace tensorhaul::exec
