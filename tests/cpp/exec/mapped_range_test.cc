#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <future>
#include <numeric>
#include <thread>

#include "base/dims.h"
#include "base/memory.h"
#include "io/local/file_source.h"
#include "io/local/page_cache.h"
#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/checkpoint.h"
#include "tensorhaul/save.h"

namespace tensorhaul {
namespace {

using namespace std::chrono_literals;
using testing::FailsWith;

// Asks the system itself, so that a fault in MappedRange fails the tests instead of skipping them.
bool GivesLeasesAndHugePages(const std::filesystem::path& path) {
  const io::Descriptor file = io::Descriptor::Open(path.c_str(), O_RDONLY);
  if (!io::HasHugePages(file.get()) || fcntl(file.get(), F_SETLEASE, F_RDLCK) != 0) return false;
  void* const page = mmap(nullptr, kHugePage, PROT_READ, MAP_SHARED, file.get(), 2 * kHugePage);
  rusage before{};
  rusage after{};
  getrusage(RUSAGE_THREAD, &before);
  const bool populated = io::Populate({static_cast<std::byte*>(page), kHugePage});
  getrusage(RUSAGE_THREAD, &after);
  munmap(page, kHugePage);
  return populated && after.ru_minflt - before.ru_minflt == 1;
}

int CountReads(const std::function<void()>& work) {
  std::atomic<int> reads = 0;
  const testing::FaultySystem counting([&](std::string_view call) {
    reads += call == "pread" ? 1 : 0;
    return 0;
  });
  work();
  return reads;
}

// A torch.save file of 29 MB, cached in huge pages. It has a checksum.
class MappedFile : public ::testing::Test {
 protected:
  void SetUp() override {
    std::iota(values_.begin(), values_.end(), 0);
    Write();
    if (!GivesLeasesAndHugePages(path_)) GTEST_SKIP() << "no leases or no huge pages here";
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

  Tensor Load() const { return Checkpoint::Open(path_).Load("w", {}, {}, {.threads = 2}); }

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
  std::vector<int64_t> part(kRows * 799);
  const ReadRequest request{
      "w", {part.data(), DType::kI64, {kRows, 799}}, Selection{{{0, kRows}}, {{1001, 1800}}}};
  const Checkpoint checkpoint = Checkpoint::Open(path_);
  EXPECT_LT(CountReads([&] { checkpoint.Read({&request, 1}, {.threads = 2}); }), kRows / 2);
  auto value = part.begin();
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t column = 1001; column < 1800; ++column) {
      ASSERT_EQ(*value++, (row * kColumns) + column);
    }
  }
}

TEST_F(MappedFile, Fp8CodesGiveTheBitsThatReadingThemGives) {
  std::vector<float> scales(CeilDiv(4 * kRows, 128) * CeilDiv(kColumns, 128));
  std::iota(scales.begin(), scales.end(), 0.5F);
  const std::vector<NamedTensor> tensors = {
      {"w", {values_.data(), DType::kF8E4M3, {4 * kRows, kColumns}}},
      {"w_scale_inv",
       {scales.data(), DType::kF32, {CeilDiv(4 * kRows, 128), CeilDiv(kColumns, 128)}}}};
  Save(tensors, path_);
  Recache();
  std::string mapped;
  std::string read;
  const int few = CountReads([&] { mapped = testing::BytesOf(Load()); });
  const io::Descriptor writer = io::Descriptor::Open(path_.c_str(), O_WRONLY);
  EXPECT_GT(CountReads([&] { read = testing::BytesOf(Load()); }), few + 100);
  EXPECT_TRUE(mapped == read);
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
  std::unique_ptr<io::MappedRange> window = file->Map(kOffset, kLength);
  ASSERT_NE(window, nullptr);
  EXPECT_FALSE(window->IsWantedBack());
  auto truncation = std::async(std::launch::async, [&] { std::filesystem::resize_file(path_, 9); });
  while (!window->IsWantedBack() && truncation.wait_for(1ms) == std::future_status::timeout) {
  }
  EXPECT_EQ(truncation.wait_for(50ms), std::future_status::timeout);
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

TEST_F(MappedFile, TheEnvironmentCanTurnMappingOff) {
  setenv("TENSORHAUL_MMAP", "0", 1);
  const io::SourcePtr unmapped = io::OpenFile(path_);
  EXPECT_TRUE(IsWhole(Load()));
  unsetenv("TENSORHAUL_MMAP");
  EXPECT_EQ(unmapped->Map(kOffset, kLength), nullptr);
  EXPECT_NE(io::OpenFile(path_)->Map(kOffset, kLength), nullptr);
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
