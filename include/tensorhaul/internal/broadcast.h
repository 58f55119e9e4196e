#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "tensorhaul/internal/batch_reader.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// One rank's part in moving one batch.
struct BroadcastStep {
  size_t batch = 0;
  int64_t bytes = 0;
  std::optional<int64_t> parent{};  // The rank that sends it here; none for the one that reads it.
  std::vector<int64_t> children{};
  // What this rank keeps. Here `request` is a position among the rank's own destinations.
  std::vector<BatchReader::Piece> pieces{};
};

// Ranks compare notes between rounds, so all have the same number of them, which is at least one.
using Rounds = std::vector<std::vector<BroadcastStep>>;

// Whose a request is.
struct Owner {
  int64_t rank = 0;
  size_t destination = 0;
};

// Says who sends which batch to whom, for each of `ranks`, of which the first reads. Each batch
// travels down a tree of the ranks that want it. There is an owner for each request of `batches`,
// and a round moves about `round_bytes`.
std::map<int64_t, Rounds> ScheduleBroadcast(const BatchReader& batches,
                                            std::span<const Owner> owners,
                                            std::span<const int64_t> ranks, int64_t round_bytes);

}  // namespace tensorhaul::internal
