#pragma once

#include <vector>

#include "exec/writer.h"
#include "io/store.h"
#include "tensorhaul/sharding.h"

namespace tensorhaul::exec {

// A part of an output, and each place in the files where its row-major bytes go.
struct Share {
  Selection selection;  // Ascending intervals with a step of one.
  std::vector<std::pair<io::OutputFile*, int64_t>> places{};
};

// Runs each producer once, and writes the shares of its outputs, which are indexed as by SpecsOf.
// The files are left unfinished.
void Scatter(const Producers& producers, const std::vector<std::vector<Share>>& shares,
             bool check_records, const JobOptions& options);

}  // namespace tensorhaul::exec
