#pragma once

#include <optional>
#include <string>

namespace tensorhaul {

// The CPUs' worth of time that this process's cgroups allow it, rounded up; nothing if they set no
// limit. Tests give another `root` for /proc and /sys.
std::optional<int> CpuQuota(const std::string& root = "");

// The CPUs that this thread may run on, but no more than the quota.
int UsableCpus();

}  // namespace tensorhaul
