#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <mutex>
#include <set>

#include "base/cpus.h"
#include "exec/job.h"
#include "support/helpers.h"

namespace tensorhaul::exec {
namespace {

using testing::WriteFile;

// Calls `probe` on each of three threads of one job, and collects the answers.
template <typename Probe>
std::set<int> AskThreeThreads(const Probe& probe) {
  std::latch all_running(3);
  std::mutex mutex;
  std::set<int> answers;
  Job({.threads = 3}, int64_t{1} << 30).ParallelFor(3, [&](int64_t, TileBuffers&) {
    all_running.arrive_and_wait();
    const std::scoped_lock lock(mutex);
    answers.insert(probe());
  });
  return answers;
}

TEST(ThreadPool, ThreadsLastBetweenCalls) {
  const std::set<int> first = AskThreeThreads(gettid);
  EXPECT_EQ(first.size(), 3);
  EXPECT_EQ(AskThreeThreads(gettid), first);
}

TEST(ThreadPool, BothSidesOfAForkGetThreads) {
  AskThreeThreads(gettid);
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(AskThreeThreads(gettid).size() == 3 ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(AskThreeThreads(gettid).size(), 3);
}

TEST(ThreadPool, ThreadsFollowTheCallersCpus) {
  const auto allowed = [] {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof(cpus), &cpus);
    return CPU_COUNT(&cpus);
  };
  const std::set<int> all = AskThreeThreads(allowed);
  std::jthread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_THAT(AskThreeThreads(allowed), ::testing::ElementsAre(1));
  }).join();
  EXPECT_EQ(AskThreeThreads(allowed), all);
}

TEST(CpuQuota, TheTightestAncestorCounts) {
  const testing::TempFolder root;
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  WriteFile(root / "proc/self/cgroup", "0::/pod/job\n");
  WriteFile(root / "sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  WriteFile(root / "sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  WriteFile(root / "sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(CpuQuota(root.path()), 3);
}

TEST(CpuQuota, AContainerSeesItsVersion1GroupAsTheRoot) {
  const testing::TempFolder root;
  WriteFile(root / "proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  WriteFile(root / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  WriteFile(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CpuQuota(root.path()), std::nullopt);
  WriteFile(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(CpuQuota(root.path()), 1);
}

}  // namespace
}  // namespace tensorhaul::exec
