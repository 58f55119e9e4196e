#include "io/remote/s3/part_sender.h"

#include <chrono>

#include "base/fail.h"
#include "io/interruption.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

constexpr int64_t kMostBytesInFlight = int64_t{160} << 20;

}  // namespace

template <typename IsReady>
std::unique_lock<std::mutex> PartSender::Await(const IsReady& is_ready) {
  std::unique_lock lock(mutex_);
  while (!part_ended_.wait_for(lock, std::chrono::milliseconds(20),
                               [&] { return failure_ || is_ready(); })) {
    lock.unlock();
    PollWhileWaiting();
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
  return lock;
}

void PartSender::Start(Scratch buffer, int64_t bytes, std::function<void()> send) {
  const int64_t most = RequestsInFlight();
  const auto lock = Await([&] {
    // Even the largest parts go two at a time.
    return parts_in_flight_ < std::min<int64_t>(most, 2) ||
           (parts_in_flight_ < most && bytes_in_flight_ + bytes <= kMostBytesInFlight);
  });
  std::erase_if(threads_, [](const std::future<void>& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  threads_.push_back(std::async(std::launch::async, &PartSender::Run, this, std::move(buffer),
                                bytes, std::move(send)));
  ++parts_in_flight_;
  bytes_in_flight_ += bytes;
}

void PartSender::Run(Scratch buffer, int64_t bytes, const std::function<void()>& send) {
  std::exception_ptr failure;
  try {
    const ScopedPoll poll([&] {
      if (stopping_) Fail(ErrorKind::kCancelled, "", "cancelled");
    });
    send();
  } catch (...) {
    failure = std::current_exception();
  }
  buffers_.GiveBack(std::move(buffer));
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = failure;
  --parts_in_flight_;
  bytes_in_flight_ -= bytes;
  part_ended_.notify_all();
}

void PartSender::Drain() {
  std::ignore = Await([&] { return parts_in_flight_ == 0; });
}

void PartSender::Stop() {
  stopping_ = true;
  threads_.clear();
}

}  // namespace tensorhaul::io
