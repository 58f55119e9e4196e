#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <list>
#include <mutex>

#include "base/memory.h"

namespace tensorhaul::io {

// Sends the parts of an output's files, each on a thread of its own, within a bound on their
// memory. Any number of threads may use it at once. After one part fails, all its calls throw.
class PartSender {
 public:
  PartSender() = default;
  PartSender(const PartSender&) = delete;
  PartSender& operator=(const PartSender&) = delete;
  ~PartSender() { Stop(); }

  Scratch TakeBuffer() { return buffers_.Take(); }
  // Waits for room, and has `send` called. The buffer is used again once that has returned.
  void Start(Scratch buffer, int64_t bytes, std::function<void()> send);
  // Returns once all that was started has been sent.
  void Drain();
  // Ends what is being sent, and waits for its threads.
  void Stop();

 private:
  void Run(Scratch buffer, int64_t bytes, const std::function<void()>& send);
  template <typename IsReady>
  std::unique_lock<std::mutex> Await(const IsReady& is_ready);

  std::mutex mutex_;
  std::condition_variable part_ended_;
  ScratchPool buffers_;
  int64_t parts_in_flight_ = 0;
  int64_t bytes_in_flight_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
  std::list<std::future<void>> threads_;
};

}  // namespace tensorhaul::io
