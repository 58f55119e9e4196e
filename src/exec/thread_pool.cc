#include "exec/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace tensorhaul::exec {

class PooledThread {
 public:
  PooledThread() = default;
  PooledThread(const PooledThread&) = delete;
  PooledThread& operator=(const PooledThread&) = delete;
  ~PooledThread() {
    Signal([&] { ending_ = true; });
    thread_.join();
  }

  void Start(const std::function<void()>& work) {
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0 && !CPU_EQUAL(&cpus, &cpus_)) {
      pthread_setaffinity_np(thread_.native_handle(), sizeof(cpus), &cpus);
      cpus_ = cpus;
    }
    Signal([&] { waiting_work_ = &work; });
  }

  // Takes the work back if it has not begun, and else waits for its end.
  void Stop() {
    std::unique_lock lock(mutex_);
    waiting_work_ = nullptr;
    changed_.wait(lock, [&] { return !working_; });
  }

  bool StopWithin(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    waiting_work_ = nullptr;
    return changed_.wait_for(lock, time, [&] { return !working_; });
  }

 private:
  template <typename Change>
  void Signal(const Change& change) {
    {
      const std::scoped_lock lock(mutex_);
      change();
    }
    changed_.notify_all();
  }

  // The host's own threads must get the signals that are sent to the process.
  static void BlockSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS, SIGTRAP, SIGPROF}) {
      sigdelset(&blocked, own);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  }

  void Serve() {
    BlockSignals();
    pthread_setname_np(pthread_self(), "tensorhaul");
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return ending_ || waiting_work_ != nullptr; });
      if (ending_) return;
      const std::function<void()>& work = *std::exchange(waiting_work_, nullptr);
      working_ = true;
      lock.unlock();
      work();
      Signal([&] { working_ = false; });
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* waiting_work_ = nullptr;
  bool working_ = false;
  bool ending_ = false;
  cpu_set_t cpus_{};
  // Last, since it uses the others at once.
  std::thread thread_{[this] { Serve(); }};
};

namespace {

class Pool {
 public:
  static Pool& OfProcess() {
    // Never destroyed: other threads may still run jobs while the process exits.
    static auto* const pool = new Pool;
    return *pool;
  }

  // Throws std::system_error if the process is out of threads.
  std::unique_ptr<PooledThread> Take() {
    std::unique_lock lock(mutex_);
    if (idle_.empty()) {
      lock.unlock();
      return std::make_unique<PooledThread>();
    }
    std::unique_ptr<PooledThread> thread = std::move(idle_.back());
    idle_.pop_back();
    return thread;
  }

  void GiveBack(std::unique_ptr<PooledThread> thread) {
    const std::scoped_lock lock(mutex_);
    if (idle_.size() < kMostIdle) idle_.push_back(std::move(thread));
  }

 private:
  static constexpr size_t kMostIdle = 64;

  Pool() {
    idle_.reserve(kMostIdle);
    const auto before_fork = [] {
      OfProcess().mutex_.lock();
      OfProcess().idle_.clear();
    };
    const auto after_fork = [] { OfProcess().mutex_.unlock(); };
    pthread_atfork(before_fork, after_fork, after_fork);
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<PooledThread>> idle_;
};

}  // namespace

Helpers::Helpers(std::function<void()> work) : work_(std::move(work)) {}

Helpers::~Helpers() {
  for (std::unique_ptr<PooledThread>& thread : threads_) {
    thread->Stop();
    Pool::OfProcess().GiveBack(std::move(thread));
  }
}

bool Helpers::WaitFor(std::chrono::milliseconds time) {
  return std::ranges::all_of(threads_,
                             [&](const auto& thread) { return thread->StopWithin(time); });
}

void Helpers::GrowTo(int64_t count) {
  try {
    while (!out_of_threads_ && std::ssize(threads_) < count) {
      threads_.emplace_back(Pool::OfProcess().Take())->Start(work_);
    }
  } catch (const std::system_error&) {
    out_of_threads_ = true;
  }
}

}  // namespace tensorhaul::exec
