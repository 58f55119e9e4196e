#include "tensorhaul/activations.h"

#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "support/helpers.h"

namespace tensorhaul {
namespace {

using ::testing::ElementsAre;

constexpr std::array<int32_t, 6> kData = {0, 1, 2, 3, 4, 5};

ActivationWriter WithFiveRows(const std::filesystem::path& path) {
  ActivationWriter writer(path);
  writer.Append({kData.data(), DType::kI32, {3, 2}});
  writer.Append({kData.data(), DType::kI32, {2, 2}, {1, 3}});
  return writer;
}

std::vector<int32_t> Elements(const std::optional<Tensor>& batch) {
  const auto* data = static_cast<const int32_t*>(batch.value().data());
  return {data, data + (batch->size_bytes() / 4)};
}

TEST(Activations, RowsComeBackInTheOrderAsked) {
  const testing::TempFolder folder;
  WithFiveRows(folder / "block.pkl").Commit();
  const ActivationReader reader(folder / "block.pkl");
  EXPECT_THAT(reader.shape(), ElementsAre(5, 2));
  ActivationBatches batches = reader.Batches({.batch_size = 2, .indices = Dims{-1, 0, 1}});
  EXPECT_THAT(Elements(batches.Next()), ElementsAre(1, 4, 0, 1));
  EXPECT_THAT(Elements(batches.Next()), ElementsAre(2, 3));
  EXPECT_FALSE(batches.Next());
}

TEST(Activations, AForkedChildNeitherHangsNorRemovesFiles) {
  const testing::TempFolder folder;
  WithFiveRows(folder / "done.pkl").Commit();
  ActivationWriter writer = WithFiveRows(folder / "open.pkl");
  ActivationWriter assigned = WithFiveRows(folder / "assigned.pkl");
  std::optional batches = ActivationReader(folder / "done.pkl").Batches({});
  const pid_t child = fork();
  if (child == 0) {
    writer.Discard();
    assigned = std::move(writer);
    batches.reset();
    // In _exit, TSan would report the parent's read-ahead thread as leaked, if that has just ended.
    syscall(SYS_exit_group, 0);
    std::abort();
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  writer.Commit();
  assigned.Commit();
  EXPECT_THAT(ActivationReader(folder / "open.pkl").shape(), ElementsAre(5, 2));
  EXPECT_THAT(Elements(batches->Next()), ElementsAre(0, 1));
}

}  // namespace
}  // namespace tensorhaul
