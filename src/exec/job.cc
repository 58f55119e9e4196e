#include "exec/job.h"

#include <sched.h>

#include <algorithm>
#include <cfenv>
#include <mutex>
#include <system_error>

#include "base/fail.h"

namespace tensorhaul::exec {
namespace {

constexpr int64_t kMinMemory = 4'000'000;
constexpr int64_t kTileMemory = 3'000'000;  // What a worker's tile buffers can add up to.
constexpr int64_t kBytesWorthAThread = int64_t{512} << 10;
constexpr int kMostDefaultThreads = 16;
constexpr int kMostThreads = 1024;
constexpr std::chrono::milliseconds kReportEvery(50);

int DefaultThreads() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0) return kMostDefaultThreads;
  return std::clamp(CPU_COUNT(&cpus), 1, kMostDefaultThreads);
}

// The host may have turned on flush-to-zero, which threads inherit and which would change results.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace

Job::Job(const JobOptions& options, int64_t total_bytes)
    : options_(options), total_bytes_(total_bytes) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    Fail(ErrorKind::kInvalidArgument, "", "threads must be between 1 and {}, not {}", kMostThreads,
         options.threads);
  }
  if (options.max_memory < kMinMemory) {
    Fail(ErrorKind::kInvalidArgument, "", "the memory budget is {} bytes; it must be at least 4MB",
         options.max_memory);
  }
  const int64_t threads =
      std::min({int64_t{options.threads > 0 ? options.threads : DefaultThreads()},
                options.max_memory / kMinMemory, 1 + (total_bytes / kBytesWorthAThread)});
  workers_.resize(threads);
  slab_budget_ = (options.max_memory / threads) - kTileMemory;
}

void Job::ParallelFor(int64_t count, const std::function<void(int64_t, Worker&)>& task) {
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  const auto work = [&](Worker& worker) {
    const DefaultFloatEnvironment environment;
    try {
      for (int64_t index = next++; index < count; index = next++) {
        Poll();
        task(index, worker);
      }
    } catch (...) {
      if (!stopping_.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    try {
      for (int64_t i = 1; i < std::min<int64_t>(threads(), count); ++i) {
        helpers.emplace_back(work, std::ref(workers_[i]));
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The process is out of threads; those that did start do the work.
    }
    work(workers_[0]);
  }
  stopping_ = false;
  if (failure) std::rethrow_exception(failure);
}

void Job::Poll() {
  if (stopping_.load(std::memory_order_relaxed)) Fail(ErrorKind::kCancelled, "", "cancelled");
  if (options_.progress && std::this_thread::get_id() == owner_ &&
      std::chrono::steady_clock::now() - last_report_ >= kReportEvery) {
    Report();
  }
}

void Job::Report() {
  if (options_.progress && !options_.progress({done_bytes_, total_bytes_})) {
    Fail(ErrorKind::kCancelled, "", "cancelled");
  }
  last_report_ = std::chrono::steady_clock::now();
}

}  // namespace tensorhaul::exec
