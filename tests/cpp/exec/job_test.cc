#include "exec/job.h"

#include <cstring>
#include <thread>

#include "support/helpers.h"
#include "tensorhaul/checkpoint.h"

namespace tensorhaul::exec {
namespace {

using testing::FailsWith;

constexpr int64_t kLargeJob = int64_t{1} << 30;

TEST(Executor, RunsEachTaskOnce) {
  std::vector<std::atomic<int>> runs(1000);
  Job job({.threads = 4}, kLargeJob);
  job.ParallelFor(1000, [&](int64_t i, TileBuffers&) { ++runs[i]; });
  EXPECT_EQ(std::count(runs.begin(), runs.end(), 1), 1000);
}

TEST(Executor, WorkersHaveStoppedWhenAnErrorReturns) {
  std::atomic<int> running = 0;
  std::atomic<int> started = 0;
  Job job({.threads = 4}, kLargeJob);
  const auto task = [&](int64_t i, TileBuffers&) {
    ++started;
    if (i == 10) throw Error(ErrorKind::kCorrupt, "file", "broken");
    ++running;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    --running;
  };
  EXPECT_THAT([&] { job.ParallelFor(10'000, task); }, FailsWith(ErrorKind::kCorrupt, "broken"));
  EXPECT_EQ(running, 0);
  EXPECT_LT(started, 10'000);
}

TEST(Executor, TheCallbackCancelsFromTheCallingThread) {
  const auto caller = std::this_thread::get_id();
  const auto cancel = [&](const Progress&) { return std::this_thread::get_id() != caller; };
  Job job({.threads = 3, .progress = cancel}, kLargeJob);
  const auto task = [](int64_t, TileBuffers&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  EXPECT_THAT([&] { job.ParallelFor(100'000, task); },
              FailsWith(ErrorKind::kCancelled, "cancelled"));
}

TEST(Executor, TheBudgetLimitsTheThreads) {
  EXPECT_EQ(Job({.threads = 64, .max_memory = 8'000'000}, kLargeJob).threads(), 2);
  EXPECT_THAT([] { Job({.max_memory = 1000}, 0); },
              FailsWith(ErrorKind::kInvalidArgument, "at least 4MB"));
}

TEST(Executor, ManyThreadsShareOneCheckpoint) {
  const Checkpoint checkpoint = Checkpoint::Open(TENSORHAUL_ROOT "/samples/tiny-fp8");
  const std::string name = "model.layers.1.mlp.up_proj.weight";
  const Tensor whole = checkpoint.Load(name, DType::kF32);
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int rank = 0; rank < 8; ++rank) {
    threads.emplace_back([&, rank] {
      const Sharding sharding({8}, {Placement::Shard(0)}, rank);
      const Tensor shard = checkpoint.Load(name, DType::kF32, sharding.Intervals(whole.shape()));
      const auto* expected = static_cast<const char*>(whole.data()) + (rank * shard.size_bytes());
      EXPECT_EQ(shard.shape(), (Dims{32, 128}));
      EXPECT_EQ(std::memcmp(shard.data(), expected, shard.size_bytes()), 0);
    });
  }
}

}  // namespace
}  // namespace tensorhaul::exec
