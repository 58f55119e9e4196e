#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>

namespace tensorhaul::io {

// This process's own T. A forked child gets a new one, and neither uses nor frees its parent's,
// whose locks may be held and whose connections are the parent's.
template <typename T>
T& OfThisProcess() {
  struct Owned {
    pid_t process = getpid();
    T value{};
  };
  static std::atomic<Owned*> latest = nullptr;
  Owned* known = latest;
  if (known != nullptr && known->process == getpid()) return known->value;
  auto made = std::make_unique<Owned>();
  return latest.compare_exchange_strong(known, made.get()) ? made.release()->value : known->value;
}

}  // namespace tensorhaul::io
