#include <numeric>
#include <random>

#include "exec/reader.h"
#include "io/local/file_source.h"
#include "plan/read_plan.h"
#include "plan/tiling.h"
#include "support/helpers.h"

namespace tensorhaul::plan {
namespace {

using testing::FailsWith;
using views::LogicalTensor;

class Planning : public ::testing::Test {
 protected:
  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

  // A tensor whose values are their own row-major positions, in a file, as a grid of chunks that
  // each have their own order of dimensions and their own padding.
  LogicalTensor MakeChunked(const Dims& shape) {
    auto tensor = std::make_shared<StoredTensor>(StoredTensor{"t", DType::kI32, shape});
    Dims cell = shape;
    int64_t cells = 1;
    for (size_t d = 0; d < shape.size(); ++d) {
      cell[d] = CeilDiv(shape[d], 1 + Below(5));
      cells *= CeilDiv(shape[d], cell[d]);
    }
    std::vector<int32_t> file;
    for (int64_t i = 0; i < cells; ++i) {
      Chunk chunk{
          .box = GridCell(shape, cell, i), .strides = shape, .offset = 4 * std::ssize(file)};
      std::vector<size_t> order(shape.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::shuffle(order, random_);
      int64_t extent = 1;
      for (const size_t d : order) {
        chunk.strides[d] = extent;
        extent *= chunk.box.shape[d] + Below(2);
      }
      const size_t start = file.size();
      file.resize(start + extent, -1);
      const Dims strides = RowMajorStrides(shape);
      Dims index(shape.size(), 0);
      do {
        file[start + Dot(index, chunk.strides)] =
            Dot(index, strides) + Dot(chunk.box.origin, strides);
      } while (Advance(index, chunk.box.shape));
      tensor->chunks.push_back(chunk);
    }
    testing::WriteFile(folder_ / "data",
                       {reinterpret_cast<const char*>(file.data()), 4 * file.size()});
    const io::SourcePtr source = io::OpenFile(folder_ / "data");
    for (Chunk& chunk : tensor->chunks) chunk.source = source;
    return LogicalTensor::Of(tensor);
  }

  void CheckRandomSelection(const LogicalTensor& tensor) {
    Selection selection(tensor.shape.size());
    std::vector<Dims> indices(selection.size());
    for (size_t d = 0; d < selection.size(); ++d) {
      for (int64_t n = 1 + Below(2); n > 0; --n) {
        const int64_t start = Below(CeilDiv(tensor.shape[d], 2));
        const Interval interval{start, tensor.shape[d] - Below(CeilDiv(tensor.shape[d], 2)),
                                1 + (Below(4) / 3 * 2)};
        selection[d].push_back(interval);
        for (int64_t i = start; i < interval.stop; i += interval.step) indices[d].push_back(i);
      }
    }
    Tensor out(Below(2) == 0 ? DType::kI32 : DType::kI64, SelectedShape(selection));
    Plan plan;
    AddRead(plan, tensor, selection, out.view());
    exec::RunPlan(std::move(plan), {.check_records = true}, {});
    const Dims strides = RowMajorStrides(tensor.shape);
    Dims index(selection.size(), 0);
    for (int64_t i = 0; i < ElementCount(out.shape()); ++i, Advance(index, out.shape())) {
      int64_t expected = 0;
      for (size_t d = 0; d < index.size(); ++d) expected += indices[d][index[d]] * strides[d];
      const int64_t actual = out.dtype() == DType::kI32 ? static_cast<int32_t*>(out.data())[i]
                                                        : static_cast<int64_t*>(out.data())[i];
      ASSERT_EQ(actual, expected) << FormatDims(tensor.shape) << " at " << FormatDims(index);
    }
  }

 private:
  testing::TempFolder folder_;
  std::mt19937 random_{7};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(Planning, AnySelectionOfAnyChunkingIsRight) {
  for (const Dims& shape : std::vector<Dims>{{}, {1}, {50}, {13, 17}, {6, 1, 9}, {5, 7, 6, 4}}) {
    for (int round = 0; round < 10; ++round) CheckRandomSelection(MakeChunked(shape));
  }
  for (const Dims& shape : std::vector<Dims>{{200'000}, {700, 900}, {3, 40'000}, {40, 50, 130}}) {
    for (int round = 0; round < 2; ++round) CheckRandomSelection(MakeChunked(shape));
  }
}

TEST(Plan, RefusesAHole) {
  const std::vector<float> values(6);
  auto stored = std::make_shared<StoredTensor>(
      StoredTensor::InMemory("t", {values.data(), DType::kF32, {2, 3}}));
  stored->shape = {3, 3};
  Tensor out(DType::kF32, {3, 3});
  Plan plan;
  EXPECT_THAT([&] { AddRead(plan, LogicalTensor::Of(stored), SelectAll({3, 3}), out.view()); },
              FailsWith(ErrorKind::kCorrupt, "hold 6 of the 9 elements wanted of tensor 't'"));
}

TEST(Plan, StopsWhenItsPollThrows) {
  const std::vector<float> values(2);
  const LogicalTensor tensor = LogicalTensor::Of(std::make_shared<StoredTensor>(
      StoredTensor::InMemory("t", {values.data(), DType::kF32, {2}})));
  const Selection many_times = {std::vector<Interval>(1000, {0, 2})};
  Tensor out(DType::kF32, {2000});
  Plan plan;
  const auto poll = [&] {
    if (plan.size() == 3) throw Error(ErrorKind::kCancelled, "", "cancelled");
  };
  EXPECT_THAT([&] { AddRead(plan, tensor, many_times, out.view(), poll); },
              FailsWith(ErrorKind::kCancelled, "cancelled"));
  EXPECT_EQ(plan.size(), 3);
}

TEST(Slabs, FollowOneAnotherAndStayWithinTheirLimit) {
  for (const int64_t limit : {1, 3, 7, 20, 36, 1000}) {
    const Slabs slabs({3, 5, 7}, limit);
    int64_t next = 0;
    for (int64_t i = 0; i < slabs.count(); ++i) {
      const Box slab = slabs.At(i);
      EXPECT_EQ(slabs.Start(slab), next);
      EXPECT_LE(ElementCount(slab.shape), limit);
      next += ElementCount(slab.shape);
    }
    EXPECT_EQ(next, 105);
  }
  EXPECT_EQ(Slabs({4, 0}, 10).count(), 0);
}

}  // namespace
}  // namespace tensorhaul::plan
