#include "tensorhaul/internal/broadcast.h"

#include <algorithm>

namespace tensorhaul::internal {
namespace {

// Each rank passes a batch on to this many of those that want it too.
constexpr size_t kRelays = 2;

// For the first of equal requests, and a rank: that rank's destinations.
using Wanting = std::map<std::pair<size_t, int64_t>, std::vector<size_t>>;

// The tree's root is the first member.
BroadcastStep StepOf(size_t member, const Dims& members, const BatchReader::Batch& batch,
                     const Wanting& wanting) {
  BroadcastStep step{.bytes = batch.bytes};
  if (member > 0) step.parent = members[(member - 1) / kRelays];
  const size_t first_child = (member * kRelays) + 1;
  for (size_t c = first_child; c < std::min(first_child + kRelays, members.size()); ++c) {
    step.children.push_back(members[c]);
  }
  for (const BatchReader::Piece& piece : batch.pieces) {
    const auto found = wanting.find({piece.request, members[member]});
    if (found == wanting.end()) continue;
    for (const size_t destination : found->second) {
      step.pieces.emplace_back(piece).request = destination;
    }
  }
  return step;
}

}  // namespace

std::map<int64_t, Rounds> ScheduleBroadcast(const BatchReader& batches,
                                            std::span<const Owner> owners,
                                            std::span<const int64_t> ranks, int64_t round_bytes) {
  Wanting wanting;
  for (size_t i = 0; i < owners.size(); ++i) {
    wanting[{batches.first_equal().at(i), owners[i].rank}].push_back(owners[i].destination);
  }
  std::map<int64_t, Rounds> schedule;
  for (const int64_t rank : ranks) schedule[rank].emplace_back();
  int64_t in_round = 0;
  for (size_t b = 0; b < batches.batches().size(); ++b) {
    const BatchReader::Batch& batch = batches.batches()[b];
    if (in_round >= round_bytes) {
      in_round = 0;
      for (auto& [rank, rounds] : schedule) rounds.emplace_back();
    }
    in_round += batch.bytes;
    Dims members = {ranks[0]};
    std::ranges::remove_copy(batch.receivers, std::back_inserter(members), ranks[0]);
    for (size_t m = 0; m < members.size(); ++m) {
      schedule.at(members[m]).back().emplace_back(StepOf(m, members, batch, wanting)).batch = b;
    }
  }
  return schedule;
}

}  // namespace tensorhaul::internal
