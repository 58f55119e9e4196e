#pragma once

#include <hwy/targets.h>

#include <algorithm>
#include <vector>

#include "kernels/kernels.h"

namespace tensorhaul::testing {

// The kernels of every SIMD target that was compiled and that this CPU runs.
inline std::vector<const kernels::Kernels*> RunnableKernels() {
  std::vector<const kernels::Kernels*> runnable;
  const int64_t supported = hwy::SupportedTargets();
  for (int64_t left = supported; left != 0; left &= left - 1) {
    hwy::SetSupportedTargetsForTest(left & -left);
    const kernels::Kernels* found = &kernels::DispatchKernels();
    if (found != &kernels::ScalarKernels() && std::ranges::count(runnable, found) == 0) {
      runnable.push_back(found);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  return runnable;
}

}  // namespace tensorhaul::testing
