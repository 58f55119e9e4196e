#include "base/cpus.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <thread>

#include "base/dims.h"

namespace tensorhaul {
namespace {

// INT_MAX if the group has no limit, which version 2 spells "max" and version 1 "-1".
int64_t QuotaOf(const std::string& group, bool is_version_2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_version_2) {
    std::ifstream(group + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? CeilDiv(quota, period) : INT_MAX;
}

}  // namespace

std::optional<int> CpuQuota(const std::string& root) {
  int64_t least = INT_MAX;
  std::ifstream lines(root + "/proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(lines, number, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, path)) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // Every ancestor's limit holds too. A container may see only its own group, as the root.
    for (size_t end = path.size(); end != std::string::npos;
         end = end > 0 ? path.rfind('/', end - 1) : std::string::npos) {
      least = std::min(least, QuotaOf(mount + path.substr(0, end), is_version_2));
    }
  }
  return least < INT_MAX ? std::optional(static_cast<int>(least)) : std::nullopt;
}

int UsableCpus() {
  static const int quota = CpuQuota().value_or(INT_MAX);
  cpu_set_t cpus;
  const int allowed = sched_getaffinity(0, sizeof(cpus), &cpus) == 0
                          ? CPU_COUNT(&cpus)
                          : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(allowed, 1, quota);
}

}  // namespace tensorhaul
