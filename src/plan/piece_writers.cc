#include "plan/piece_writers.h"

#include <algorithm>

namespace tensorhaul::plan {

void ChooseWriters(std::vector<Piece*> pieces, int64_t ranks) {
  // The pieces that leave no choice come first, and then the largest, so that small ones even out.
  const auto choices = std::ranges::stable_partition(
      pieces, [](const Piece* piece) { return piece->replicas.size() == 1; });
  std::ranges::stable_sort(choices, std::greater(), &Piece::bytes);
  Dims load(ranks, 0);
  std::vector<std::vector<bool>> chosen(ranks);
  const auto is_chosen = [&](const Replica& copy) {
    return copy.number < std::ssize(chosen[copy.rank]) && chosen[copy.rank][copy.number];
  };
  for (Piece* piece : pieces) {
    const auto [rank, number] = piece->writer = std::ranges::min(
        piece->replicas, {},
        [&](const Replica& copy) { return is_chosen(copy) ? -1 : load[copy.rank]; });
    if (is_chosen(piece->writer)) continue;
    load[rank] += piece->bytes;
    chosen[rank].resize(std::max<size_t>(chosen[rank].size(), number + 1));
    chosen[rank][number] = true;
  }
}

}  // namespace tensorhaul::plan
