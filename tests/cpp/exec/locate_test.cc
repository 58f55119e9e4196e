#include "exec/locate.h"

#include <thread>

#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"

namespace tensorhaul::exec {
namespace {

using namespace std::chrono_literals;
using testing::FailsWith;

// A DCP folder with one file of many chunks.
class ManyChunks : public ::testing::Test {
 protected:
  ManyChunks() {
    std::vector<NamedTensor> tensors;
    for (int i = 0; i < kChunks; ++i) {
      tensors.push_back({std::to_string(i), {&stored[i], DType::kU8, {i % 2 == 0 ? 7 : kLarge}}});
      requests.push_back(
          {tensors.back().name, {&read[i * kLarge], DType::kU8, tensors.back().view.shape}});
    }
    Save(tensors, folder / "dcp", {.format = Format::kDcp});
  }

  static constexpr int kChunks = 600;
  static constexpr int64_t kLarge = 5000;
  const std::string stored = std::string(kLarge + kChunks, 'x');
  std::string read = std::string(kLarge * kChunks, '-');
  std::vector<ReadRequest> requests;
  const testing::TempFolder folder;
};

TEST_F(ManyChunks, EachTakesOneReadForItsHeadersAndOneForItsValues) {
  const Checkpoint checkpoint = Checkpoint::Open(folder / "dcp");
  std::atomic<int> calls = 0;
  const testing::FaultySystem counting([&](std::string_view) {
    ++calls;
    return 0;
  });
  checkpoint.Read(requests);
  EXPECT_EQ(std::ranges::count(read, 'x'), kChunks / 2 * (7 + kLarge));
  EXPECT_LE(calls, 2.1 * kChunks);
}

TEST_F(ManyChunks, LocatingThemCanBeCancelled) {
  const Checkpoint checkpoint = Checkpoint::Open(folder / "dcp");
  std::atomic<int> calls = 0;
  const testing::FaultySystem slow([&](std::string_view) {
    ++calls;
    std::this_thread::sleep_for(1ms);
    return 0;
  });
  const JobOptions job{.threads = 1, .progress = [](const Progress&) { return false; }};
  EXPECT_THAT([&] { checkpoint.Read(requests, job); },
              FailsWith(ErrorKind::kCancelled, "cancelled"));
  EXPECT_LT(calls, kChunks / 2);
}

TEST(Headers, AreReadSeveralAtOnce) {
  std::atomic<int> begun = 0;
  std::atomic<int> met = 0;
  const auto read = [&](int64_t) {
    ++begun;
    for (int i = 0; i < 20'000 && begun < 3; ++i) std::this_thread::sleep_for(1ms);
    met += begun == 3 ? 1 : 0;
  };
  ReadHeaders(3, read, {.threads = 3});
  EXPECT_EQ(met, 3);
}

TEST(Headers, TheFirstFileThatFailsIsReportedEvenIfItFailsLast) {
  std::atomic<bool> later_has_failed = false;
  const auto read = [&](int64_t file) {
    while (file == 0 && !later_has_failed) std::this_thread::sleep_for(1ms);
    later_has_failed = true;
    throw Error(ErrorKind::kCorrupt, "", "file " + std::to_string(file));
  };
  EXPECT_THAT([&] { ReadHeaders(9, read, {.threads = 2}); },
              FailsWith(ErrorKind::kCorrupt, "file 0"));
}

}  // namespace
}  // namespace tensorhaul::exec
