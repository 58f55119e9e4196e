#include "exec/job.h"

#include <algorithm>
#include <cfenv>
#include <condition_variable>
#include <mutex>

#include "base/cpus.h"
#include "base/fail.h"
#include "base/thresholds.h"
#include "exec/thread_pool.h"
#include "io/interruption.h"

namespace tensorhaul::exec {
namespace {

constexpr int64_t kMinMemory = 4'000'000;
constexpr int64_t kTileMemory = 3'000'000;  // What one thread's tile buffers can add up to.
constexpr int kMostDefaultThreads = 16;
// Each maps a huge page of the file for a moment, which counts as resident memory.
constexpr int64_t kReadsInFlight = 8;
constexpr int64_t kMemoryPerRead = 16'000'000;
constexpr int kMostThreads = 1024;
constexpr std::chrono::milliseconds kReportEvery(50);

int64_t ReadsInFlight(const JobOptions& options) {
  return std::min(kReadsInFlight, options.max_memory / kMemoryPerRead);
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

// Lends buffers to threads, of which there may be more.
class BufferPool {
 public:
  explicit BufferPool(std::vector<TileBuffers>& buffers) {
    for (TileBuffers& own : buffers) idle_.push_back(&own);
  }

  // Holds one set of buffers while it lives.
  class Loan {
   public:
    explicit Loan(BufferPool& pool) : pool_(pool) {
      std::unique_lock lock(pool.mutex_);
      pool.returned_.wait(lock, [&] { return !pool.idle_.empty(); });
      buffers_ = pool.idle_.back();
      pool.idle_.pop_back();
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() {
      const std::scoped_lock lock(pool_.mutex_);
      pool_.idle_.push_back(buffers_);
      pool_.returned_.notify_one();
    }

    TileBuffers& buffers() const { return *buffers_; }

   private:
    BufferPool& pool_;
    TileBuffers* buffers_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<TileBuffers*> idle_;
};

}  // namespace

Job::Job(const JobOptions& options, int64_t total_bytes, int64_t unseen_bytes)
    : options_(options), total_bytes_(total_bytes) {
  if (options.threads < 0 || options.threads > kMostThreads) {
    Fail(ErrorKind::kInvalidArgument, "", "threads must be between 1 and {}, not {}", kMostThreads,
         options.threads);
  }
  if (options.max_memory < kMinMemory) {
    Fail(ErrorKind::kInvalidArgument, "", "the memory budget is {} bytes; it must be at least 4MB",
         options.max_memory);
  }
  int64_t threads =
      std::min(options.max_memory / kMinMemory,
               1 + ((total_bytes + unseen_bytes) / CurrentThresholds().bytes_per_thread));
  if (threads > 1) {
    threads = std::min<int64_t>(threads, options.threads > 0
                                             ? options.threads
                                             : std::min(UsableCpus(), kMostDefaultThreads));
  }
  buffers_.resize(threads);
  slab_budget_ = (options.max_memory / threads) - kTileMemory;
}

void Job::ParallelFor(int64_t count, const std::function<void(int64_t, TileBuffers&)>& task,
                      const Prefetch& prefetch) {
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  BufferPool pool(buffers_);
  // Only the caller is given the helpers, and so only it starts more.
  const auto work = [&](Helpers* helpers) {
    const auto use_threads = [&](int64_t wanted) {
      if (helpers != nullptr) helpers->GrowTo(std::min(wanted, count) - 1);
    };
    const DefaultFloatEnvironment environment;
    const io::ScopedPoll waiting([this] { Poll(); });
    try {
      use_threads(threads());
      for (int64_t index = next++; index < count; index = next++) {
        Poll();
        if (prefetch.fetch && (cold_ || prefetch.is_cold(index))) {
          cold_ = true;
          use_threads(prefetch.reads_in_flight > 0 ? prefetch.reads_in_flight
                                                   : ReadsInFlight(options_));
          prefetch.fetch(index);
        }
        if (prefetch.await_turn) prefetch.await_turn(index);
        const BufferPool::Loan loan(pool);
        task(index, loan.buffers());
      }
      // The last tasks may wait long for a network, and only this thread can hear of a
      // cancellation.
      while (helpers != nullptr && !helpers->WaitFor(kReportEvery)) Poll();
    } catch (...) {
      if (!stopping_.exchange(true)) failure = std::current_exception();
    }
  };
  {
    Helpers helpers([&] { work(nullptr); });
    work(&helpers);
  }
  stopping_ = false;
  if (failure) std::rethrow_exception(failure);
}

int64_t Job::fetch_budget() const {
  return options_.max_memory / 2 / std::max<int64_t>(threads(), ReadsInFlight(options_));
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
