#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace tensorhaul::exec {

class PooledThread;

// Threads that are borrowed from the process's pool, and go back to it when this is destroyed. They
// run on the borrower's CPUs, and take no signal that is meant for the process.
//
// The pool ends its idle threads before a fork, so both processes simply start new ones.
class Helpers {
 public:
  // `work` may not throw. It must leave nothing undone if only the borrower does it, since a helper
  // that has not woken up by the end never calls it.
  explicit Helpers(std::function<void()> work);
  Helpers(const Helpers&) = delete;
  Helpers& operator=(const Helpers&) = delete;
  // Waits for those that have begun.
  ~Helpers();

  // Starts `work` on more threads, until there are `count` or the process can have no more.
  void GrowTo(int64_t count);
  // Takes the work back from those that have not begun. False if another still works after `time`.
  bool WaitFor(std::chrono::milliseconds time);
  bool empty() const { return threads_.empty(); }

 private:
  std::function<void()> work_;
  std::vector<std::unique_ptr<PooledThread>> threads_;
  bool out_of_threads_ = false;
};

}  // namespace tensorhaul::exec
