#pragma once

#include <functional>

// Lets a long wait inside a store be cancelled, and keep a progress bar alive.
namespace tensorhaul::io {

// While it lives, this thread's waits call `poll`, which throws to end them.
class ScopedPoll {
 public:
  explicit ScopedPoll(std::function<void()> poll);
  ScopedPoll(const ScopedPoll&) = delete;
  ScopedPoll& operator=(const ScopedPoll&) = delete;
  ~ScopedPoll();

 private:
  friend void PollWhileWaiting();

  std::function<void()> poll_;
  const ScopedPoll* outer_;
};

// Calls the innermost poll of this thread, or else the process's.
void PollWhileWaiting();
// Any thread may then call `poll`.
void SetPollOfProcess(void (*poll)());

}  // namespace tensorhaul::io
