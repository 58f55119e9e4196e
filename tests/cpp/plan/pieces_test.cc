#include <map>

#include "plan/slab_routes.h"
#include "support/helpers.h"

namespace tensorhaul::plan {
namespace {

constexpr int32_t kRanks = 5;

// A matrix of bytes, cut along `dim`.
std::vector<Piece> Shards(const Dims& shape, size_t dim) {
  std::vector<Piece> pieces;
  for (int32_t rank = 0; rank < kRanks; ++rank) {
    Box box = Box::Whole(shape);
    box.shape[dim] = shape[dim] / kRanks;
    box.origin[dim] = rank * box.shape[dim];
    pieces.push_back({box, ElementCount(box.shape), {{rank, 0}}, {rank, 0}});
  }
  return pieces;
}

TEST(ChooseWriters, ReplicasGoToTheRanksThatHaveLeast) {
  std::vector<Piece> pieces = {{.bytes = 30, .replicas = {{0, 0}, {1, 0}}},
                               {.bytes = 40, .replicas = {{0, 1}, {1, 1}}},
                               {.bytes = 60, .replicas = {{0, 2}}},
                               {.bytes = 40, .replicas = {{0, 1}, {1, 1}}}};
  ChooseWriters({pieces.data(), &pieces[1], &pieces[2], &pieces[3]}, 2);
  std::vector<int> writers;
  writers.reserve(pieces.size());
  for (const Piece& piece : pieces) writers.push_back(piece.writer.rank);
  // The last is tied to the second, so it costs rank 1 nothing.
  EXPECT_THAT(writers, ::testing::ElementsAre(1, 1, 0, 1));
}

TEST(SlabRouter, RowsInSharedFilesStayWhereTheyAre) {
  const Dims shape = {50, 30};
  const auto routes = SlabRouter(kRanks, 400).Add(0, 8, DType::kU8, shape, Shards(shape, 0), {});
  ASSERT_EQ(routes.size(), kRanks);
  for (int32_t rank = 0; rank < kRanks; ++rank) {
    EXPECT_EQ(routes[rank].round, Route::kLocal);
    EXPECT_EQ(routes[rank].writer, rank);
    EXPECT_EQ(routes[rank].offset, 8 + (rank * 300));
  }
}

TEST(SlabRouter, NoRankSendsOrReceivesMoreThanARoundsBytes) {
  constexpr int64_t kRoundBytes = 400;
  const Dims shape = {50, 30};
  SlabRouter router(kRanks, kRoundBytes);
  std::map<std::pair<int64_t, int64_t>, int64_t> sent;
  std::map<std::pair<int64_t, int64_t>, int64_t> received;
  for (int64_t file = 0; file < 4 * kRanks; ++file) {
    const auto owner = file % 4 == 3 ? std::nullopt : std::optional(file % kRanks);
    int64_t written = 0;
    for (const Route& route :
         router.Add(file, 0, DType::kU8, shape, Shards(shape, file % 2), owner)) {
      EXPECT_EQ(route.writer, owner.value_or(route.writer));
      EXPECT_EQ(route.offset, written);
      for (const auto& [from, box] : route.fragments) {
        written += ElementCount(box.shape);
        if (route.round == Route::kLocal) continue;
        EXPECT_LE(sent[std::pair(from.rank, route.round)] += ElementCount(box.shape), kRoundBytes);
        EXPECT_LE(received[std::pair(route.writer, route.round)] += ElementCount(box.shape),
                  kRoundBytes);
      }
    }
    EXPECT_EQ(written, ElementCount(shape));
  }
  EXPECT_FALSE(sent.empty());
}

}  // namespace
}  // namespace tensorhaul::plan
