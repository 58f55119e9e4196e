#pragma once

#include "jobs/target.h"

namespace tensorhaul::jobs {

// Target::Write for several processes: each writes some of the files, and the first publishes them
// once all have.
WriteResult WriteTogether(const Target& target, Contents contents, const Team& team,
                          bool check_records, const JobOptions& job);

}  // namespace tensorhaul::jobs
