#include "catalog/coverage.h"

#include <random>

#include "support/helpers.h"

namespace tensorhaul::formats {
namespace {

using testing::FailsWith;

StoredTensor Pieces(const Dims& shape, const std::vector<Box>& boxes) {
  static const std::byte zero{};
  const io::SourcePtr source = io::WrapMemory({&zero, 1}, "file");
  StoredTensor tensor{.name = "w", .shape = shape};
  for (const Box& box : boxes) tensor.chunks.push_back({box, Dims(shape.size(), 0), source});
  return tensor;
}

bool Tiles(const Dims& shape, const std::vector<Box>& boxes) {
  StoredTensor tensor = Pieces(shape, boxes);
  try {
    MergePieces(tensor, "folder");
    return true;
  } catch (const Error&) {
    return false;
  }
}

TEST(Coverage, AgreesWithCountingEachElement) {
  const Dims shape = {2, 3};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int tilings = 0;
  for (int round = 0; round < 5000; ++round) {
    std::vector<Box> boxes;
    std::vector<int> uses(6);
    for (size_t n = 1 + (random() % 4); n > 0; --n) {
      Box box = Box::Whole(shape);
      for (size_t d = 0; d < 2; ++d) {
        box.origin[d] = random() % shape[d];
        box.shape[d] = 1 + (random() % (shape[d] - box.origin[d]));
      }
      const bool is_copy = std::ranges::count(boxes, box) > 0;
      for (int64_t i = 0; i < 6 && !is_copy; ++i) {
        uses[i] += Intersect(box, {{i / 3, i % 3}, {1, 1}}) ? 1 : 0;
      }
      boxes.push_back(box);
    }
    const bool once = std::ranges::count(uses, 1) == 6;
    tilings += once ? 1 : 0;
    ASSERT_EQ(Tiles(shape, boxes), once) << "round " << round;
  }
  EXPECT_GT(tilings, 50);
}

TEST(Coverage, TakesAHundredThousandChunks) {
  std::vector<Box> boxes;
  for (int64_t i = 100'000; i-- > 0;) boxes.push_back({{0, i}, {7, 1}});
  EXPECT_TRUE(Tiles({7, 100'000}, boxes));
}

TEST(Coverage, RefusesAChunkOutsideTheTensor) {
  StoredTensor tensor = Pieces({4}, {{{INT64_MAX}, {4}}});
  EXPECT_THAT([&] { MergePieces(tensor, "folder"); }, FailsWith(ErrorKind::kCorrupt, "'w'"));
}

}  // namespace
}  // namespace tensorhaul::formats
