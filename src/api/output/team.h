#pragma once

#include "api/output/destination.h"

namespace tensorhaul::api {

// Destination::Write for several processes: each writes some of the files, and the first publishes
// them once all have.
WriteResult WriteTogether(const Destination& target, OutputSpec output, const Team& team,
                          bool check_records, const JobOptions& job);

}  // namespace tensorhaul::api
