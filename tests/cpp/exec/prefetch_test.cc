#include <fcntl.h>

#include <atomic>
#include <cstring>
#include <numeric>
#include <thread>

#include "exec/job.h"
#include "io/local/file_source.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/checkpoint.h"
#include "tensorhaul/convert.h"
#include "tensorhaul/save.h"

namespace tensorhaul::exec {
namespace {

using namespace std::chrono_literals;

// Measures how many threads sleep in it at once.
class Crowd {
 public:
  void Visit(std::chrono::microseconds time) {
    const int now = ++inside_;
    for (int most = most_; now > most && !most_.compare_exchange_weak(most, now);) {
    }
    std::this_thread::sleep_for(time);
    --inside_;
  }
  int most() const { return most_; }

 private:
  std::atomic<int> inside_ = 0;
  std::atomic<int> most_ = 0;
};

TEST(Prefetch, ColdTasksAreFetchedByMoreThreadsThanRunThem) {
  Crowd fetching;
  Crowd running;
  std::vector<std::atomic<bool>> fetched(100);
  const auto fetch = [&](int64_t i) {
    fetching.Visit(10ms);
    fetched[i] = true;
  };
  const auto run = [&](int64_t i, TileBuffers&) {
    EXPECT_TRUE(fetched[i]);
    running.Visit(200us);
  };
  Job({.threads = 2}, int64_t{1} << 30)
      .ParallelFor(100, run, {[](int64_t) { return true; }, fetch});
  EXPECT_GT(fetching.most(), 2);
  EXPECT_LE(running.most(), 2);
}

TEST(Prefetch, WarmTasksAreNotFetched) {
  int runs = 0;
  const Prefetch prefetch{[](int64_t) { return false; }, [](int64_t) { FAIL(); }};
  Job({.threads = 1}, 0).ParallelFor(10, [&](int64_t, TileBuffers&) { ++runs; }, prefetch);
  EXPECT_EQ(runs, 10);
}

// Nine megabytes, which end in the middle of a huge page.
class ColdFile : public ::testing::Test {
 protected:
  void SetUp() override {
    std::iota(values_.begin(), values_.end(), 0);
    const NamedTensor tensor{"w", {values_.data(), DType::kI32, {kRows, kColumns}}};
    Save(std::span(&tensor, 1), path_);
    const io::Descriptor file = io::Descriptor::Open(path_.c_str(), O_RDONLY);
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  void ExpectRows(const Tensor& rows, int64_t first) const {
    EXPECT_EQ(std::memcmp(rows.data(), &values_[first * kColumns], rows.size_bytes()), 0);
  }

  static constexpr int64_t kRows = 2301;
  static constexpr int64_t kColumns = 1001;
  std::vector<int32_t> values_ = std::vector<int32_t>(kRows * kColumns);
  testing::TempFolder folder_;
  std::filesystem::path path_ = folder_ / "a.safetensors";
};

TEST_F(ColdFile, LoadsWhole) { ExpectRows(Checkpoint::Open(path_).Load("w"), 0); }

TEST_F(ColdFile, LoadsInPart) {
  const Selection rows = {{{499, 1600}}, {{0, kColumns}}};
  ExpectRows(Checkpoint::Open(path_).Load("w", {}, rows), 499);
}

TEST_F(ColdFile, OneThreadKeepsSeveralReadsInFlightOnASlowDisk) {
  const auto reads_in_flight = [](const std::function<void()>& job) {
    Crowd reading;
    const testing::FaultySystem slow([&](std::string_view call) {
      if (call == "pread") reading.Visit(5ms);
      return 0;
    });
    job();
    return reading.most();
  };
  const JobOptions one{.threads = 1};
  EXPECT_GT(reads_in_flight([&] { ExpectRows(Checkpoint::Open(path_).Load("w", {}, {}, one), 0); }),
            1);
  EXPECT_GT(reads_in_flight([&] { Convert(path_, folder_ / "b.pt", {.job = one}); }), 1);
}

TEST_F(ColdFile, FetchingWhatWasTruncatedRaisesNoSignal) {
  const io::SourcePtr file = io::OpenFile(path_);
  std::filesystem::resize_file(path_, 100);
  for (const bool generous : {false, true}) file->Prefetch(0, file->size(), generous);
  EXPECT_THAT([&] { file->ReadString(0, 4096); },
              testing::FailsWith(ErrorKind::kTruncated, "truncated"));
}

}  // namespace
}  // namespace tensorhaul::exec
