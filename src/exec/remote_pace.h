#pragma once

#include <optional>
#include <vector>

#include "exec/task_loop.h"

namespace tensorhaul::exec {

// How work that reads a remote source is cut into tasks, and how those are fetched.
struct Pace {
  std::vector<Work::Item> items{};  // With their bytes as they are fetched.
  int64_t task_bytes = 0;
  int64_t buffer_bytes = 0;
  int64_t reads_in_flight = 0;
};

// Nothing for other work. Each task is about one request, as large as the memory for all that are
// in flight allows.
std::optional<Pace> RemotePace(const Work& work, const Job& job);

}  // namespace tensorhaul::exec
