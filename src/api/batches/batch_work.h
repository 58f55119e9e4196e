#pragma once

#include <span>

#include "api/batches/batch_layout.h"
#include "exec/integrity_check.h"
#include "exec/task_loop.h"

namespace tensorhaul::api {

// The work of filling each buffer with its batch, in one stage each. It points into the layout and
// the check.
exec::Work BatchWork(const BatchLayout& layout,
                     std::span<const internal::BatchReader::Buffer> buffers,
                     exec::IntegrityCheck& integrity);

}  // namespace tensorhaul::api
