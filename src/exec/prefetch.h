#pragma once

#include <functional>

#include "exec/job.h"
#include "plan/extents.h"

namespace tensorhaul::exec {

// Fetches the extents that each task is going to read. `generous` is for jobs that read most of
// their files, so that what lies around an extent is wanted too.
Prefetch PrefetchExtents(const std::function<plan::Extents(int64_t task)>& extents_of,
                         bool generous);

}  // namespace tensorhaul::exec
