#include "io/interruption.h"

#include <atomic>
#include <utility>

namespace tensorhaul::io {
namespace {

thread_local const ScopedPoll* innermost_poll = nullptr;
std::atomic<void (*)()> poll_of_process = nullptr;

}  // namespace

ScopedPoll::ScopedPoll(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost_poll, this)) {}

ScopedPoll::~ScopedPoll() { innermost_poll = outer_; }

void PollWhileWaiting() {
  if (innermost_poll != nullptr) {
    innermost_poll->poll_();
  } else if (const auto poll = poll_of_process.load()) {
    poll();
  }
}

void SetPollOfProcess(void (*poll)()) { poll_of_process = poll; }

}  // namespace tensorhaul::io
