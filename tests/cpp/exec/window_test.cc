#include "io/window.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <future>
#include <numeric>
#include <thread>

#include "io/source.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/checkpoint.h"
#include "tensorhaul/save.h"

namespace tensorhaul {
namespace {

using namespace std::chrono_literals;
using testing::FailsWith;

// A torch.save file of 29 MB, cached in huge pages. It has a checksum.
class MappedFile : public ::testing::Test {
 protected:
  void SetUp() override {
    std::iota(values_.begin(), values_.end(), 0);
    Write();
    if (io::OpenFile(path_)->Map(kOffset, kLength) == nullptr) {
      GTEST_SKIP() << "this file system gives no huge pages or no leases";
    }
  }

  void Write() const {
    std::filesystem::remove(path_);
    const NamedTensor tensor{"w", {values_.data(), DType::kI32, {kRows, kColumns}}};
    Save(std::span(&tensor, 1), path_);
    Recache();
  }

  void Recache() const {
    const io::Descriptor file = io::Descriptor::Open(path_.c_str(), O_RDONLY);
    fdatasync(file.get());
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
    const io::SourcePtr source = io::OpenFile(path_);
    source->Prefetch(0, source->size(), true);
  }

  Tensor Load(std::optional<DType> dtype = {}, const std::optional<Selection>& part = {}) const {
    return Checkpoint::Open(path_).Load("w", dtype, part, {.threads = 2});
  }

  bool IsWhole(const Tensor& tensor) const {
    return std::memcmp(tensor.data(), values_.data(), values_.size() * 4) == 0;
  }

  static constexpr int64_t kRows = 1201;
  static constexpr int64_t kColumns = 6007;
  static constexpr int64_t kOffset = 2'500'001;
  static constexpr int64_t kLength = 5'000'003;
  std::vector<int32_t> values_ = std::vector<int32_t>(kRows * kColumns);
  testing::TempFolder folder_;
  std::filesystem::path path_ = folder_ / "a.pt";
};

TEST_F(MappedFile, ColumnsAreCastWithoutAReadForEachRow) {
  std::atomic<int> reads = 0;
  const testing::FaultySystem counting([&](std::string_view call) {
    reads += call == "pread" ? 1 : 0;
    return 0;
  });
  const Tensor part = Load(DType::kI64, Selection{{{0, kRows}}, {{1001, 1800}}});
  EXPECT_LT(reads, kRows / 2);
  const auto* value = static_cast<const int64_t*>(part.data());
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t column = 1001; column < 1800; ++column) {
      ASSERT_EQ(*value++, (row * kColumns) + column);
    }
  }
}

TEST_F(MappedFile, TheChecksumIsStillChecked) {
  EXPECT_TRUE(IsWhole(Load()));
  ASSERT_EQ(pwrite(io::Descriptor::Open(path_.c_str(), O_WRONLY).get(), "four", 4, kOffset), 4);
  Recache();
  EXPECT_THAT([&] { Load(); }, FailsWith(ErrorKind::kCorrupt, "checksum"));
}

TEST_F(MappedFile, ATruncationWaitsForTheWindow) {
  const io::SourcePtr file = io::OpenFile(path_);
  const std::string expected = file->ReadString(kOffset, kLength);
  std::unique_ptr<io::Window> window = file->Map(kOffset, kLength);
  ASSERT_NE(window, nullptr);
  auto truncation = std::async(std::launch::async, [&] { std::filesystem::resize_file(path_, 9); });
  EXPECT_EQ(truncation.wait_for(100ms), std::future_status::timeout);
  EXPECT_EQ(std::memcmp(window->data(), expected.data(), kLength), 0);
  window.reset();
  EXPECT_EQ(truncation.wait_for(20s), std::future_status::ready);
  EXPECT_EQ(file->Map(kOffset, kLength), nullptr);
}

TEST_F(MappedFile, AFileThatIsOpenForWritingIsReadInstead) {
  const io::Descriptor writer = io::Descriptor::Open(path_.c_str(), O_WRONLY);
  EXPECT_EQ(io::OpenFile(path_)->Map(kOffset, kLength), nullptr);
  EXPECT_TRUE(IsWhole(Load()));
}

TEST_F(MappedFile, ATruncationAtAnyMomentIsAnErrorAndNoSignal) {
  for (const auto delay : {0us, 500us, 1500us, 3000us, 6000us}) {
    Write();
    const Checkpoint checkpoint = Checkpoint::Open(path_);
    const std::jthread truncator([&] {
      std::this_thread::sleep_for(delay);
      std::filesystem::resize_file(path_, kOffset);
    });
    const auto load_until_it_fails = [&] {
      while (IsWhole(checkpoint.Load("w", {}, {}, {.threads = 2}))) {
      }
    };
    EXPECT_THROW(load_until_it_fails(), Error);
  }
}

}  // namespace
}  // namespace tensorhaul
