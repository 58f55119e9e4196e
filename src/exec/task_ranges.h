#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace tensorhaul::exec {

// Numbers the tasks of several owners in one sequence, without listing them.
class TaskRanges {
 public:
  void AddOwner(int64_t tasks) { firsts_.push_back(count() + tasks); }

  int64_t count() const { return firsts_.back(); }

  // The position of a task's owner, and the task's among that owner's.
  std::pair<size_t, int64_t> Locate(int64_t task) const {
    const size_t owner = std::ranges::upper_bound(firsts_, task) - firsts_.begin() - 1;
    return {owner, task - firsts_[owner]};
  }

 private:
  std::vector<int64_t> firsts_ = {0};
};

}  // namespace tensorhaul::exec
