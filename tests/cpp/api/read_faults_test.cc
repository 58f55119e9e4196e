// Breaks each system call in turn, under every reader, and changes the files under it.
#include <set>

#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/activations.h"
#include "tensorhaul/diff.h"
#include "tensorhaul/verify.h"

namespace tensorhaul {
namespace {

namespace fs = std::filesystem;
using testing::FaultySystem;
using testing::ReadAll;
using testing::Values;

Values Verifying(const fs::path& path) { return {{"report", Verify(path).Report()}}; }

Values Diffing(const fs::path& path) {
  return {{"report", Diff(path, TENSORHAUL_ROOT "/tests/data/foreign/zip.pt").Report()}};
}

Values ReadingBatches(const fs::path& path) {
  ActivationBatches batches = ActivationReader(path).Batches({});
  std::string bytes;
  while (const auto batch = batches.Next()) bytes += testing::BytesOf(*batch);
  return {{"rows", bytes}};
}

struct Reader {
  std::string label;
  std::string fixture;  // In tests/data.
  Values (*read)(const fs::path&) = ReadAll;
};

void PrintTo(const Reader& reader, std::ostream* stream) { *stream << reader.label; }

class ReadFaults : public ::testing::TestWithParam<Reader> {
 protected:
  ReadFaults() {
    Restore();
    expected_ = Read();
  }

  void Restore() const {
    fs::remove_all(path_);
    fs::copy(fs::path(TENSORHAUL_ROOT) / "tests/data" / GetParam().fixture, path_,
             fs::copy_options::recursive);
  }

  void HalveFiles() const {
    for (const auto& entry : fs::recursive_directory_iterator(folder_.path())) {
      if (entry.is_regular_file()) fs::resize_file(entry, entry.file_size() / 2);
    }
  }

  Values Read() const { return GetParam().read(path_); }
  const Values& expected() const { return expected_; }
  const fs::path& path() const { return path_; }

 private:
  testing::TempFolder folder_;
  fs::path path_ = folder_ / "checkpoint";
  Values expected_;
};

TEST_P(ReadFaults, AFailedCallIsReportedWithItsFile) {
  std::set<std::string_view> reported;
  for (int n = 0;; ++n) {
    const testing::OneFault fault(n, EIO);
    try {
      EXPECT_EQ(Read(), expected()) << n;
      EXPECT_THAT(fault.call(), ::testing::AnyOf("", "open", "close")) << n;
    } catch (const Error& error) {
      EXPECT_EQ(error.system_error(), EIO) << error.what();
      EXPECT_THAT(error.what(), ::testing::ContainsRegex("/checkpoint|/zip.pt"));
      reported.insert(fault.call());
    }
    if (fault.call().empty()) break;
  }
  EXPECT_THAT(reported, ::testing::UnorderedElementsAre("open", "fstat", "pread"));
}

TEST_P(ReadFaults, InterruptedAndShortCallsChangeNothing) {
  testing::InterruptingSystem system;
  EXPECT_EQ(Read(), expected());
  EXPECT_GT(system.interruptions(), 10);
}

TEST_P(ReadFaults, ATruncationInMidReadNeverGivesWrongValues) {
  int noticed = 0;
  for (int n = 0;; ++n) {
    std::atomic<int> reads = 0;
    try {
      const FaultySystem system([&](std::string_view call) {
        if (call == "pread" && reads++ == n) HalveFiles();
        return 0;
      });
      if (const Values values = Read(); values != expected()) {
        // For verify, damage is a result.
        ASSERT_EQ(GetParam().read, &Verifying) << n;
        EXPECT_THAT(values.at("report"), ::testing::HasSubstr("not ok"));
        ++noticed;
      }
    } catch (const Error& error) {
      EXPECT_THAT(error.kind(), ::testing::AnyOf(ErrorKind::kTruncated, ErrorKind::kCorrupt));
      EXPECT_THAT(error.what(), ::testing::HasSubstr(path().string()));
      ++noticed;
    }
    if (reads <= n) break;
    Restore();
  }
  EXPECT_GT(noticed, 1);
}

INSTANTIATE_TEST_SUITE_P(
    Readers, ReadFaults,
    ::testing::Values(Reader{"safetensors", "safetensors-v1/quantized.safetensors"},
                      Reader{"quantized_folder", "safetensors-v1/folder"},
                      Reader{"sharded_folder", "sharded-v1"}, Reader{"torch", "foreign/zip.pt"},
                      Reader{"torch_legacy", "foreign/legacy.pt"},
                      Reader{"torch_deflated", "foreign/deflated.pt"}, Reader{"dcp", "foreign/dcp"},
                      Reader{"dcp_with_values", "dcp-v1"}, Reader{"dcp_zstd", "foreign/dcp-zstd"},
                      Reader{"dcp_pieces", "foreign/pieces"}, Reader{"ranks", "foreign/ranks"},
                      Reader{"deepspeed", "trainers/zero1-fp32/run/global_step2"},
                      Reader{"activations", "activations-v1/block_0_mlp_in.pkl", ReadingBatches},
                      Reader{"diff", "foreign/dcp", Diffing},
                      Reader{"verify_dcp", "foreign/dcp", Verifying},
                      Reader{"verify_quantized", "safetensors-v1/folder", Verifying}),
    ::testing::PrintToStringParamName());

TEST(ForeignFiles, AllHoldTheSameValues) {
  const fs::path folder = TENSORHAUL_ROOT "/tests/data/foreign";
  const std::vector<int64_t> numbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  const Values first = ReadAll(folder / "zip.pt");
  EXPECT_EQ(first.at("b"), std::string(reinterpret_cast<const char*>(numbers.data()), 80));
  for (const auto& entry : fs::directory_iterator(folder))
    EXPECT_EQ(ReadAll(entry), first) << entry;
}

// The files of both versions have the same names and sizes, and so would pass for each other.
TEST(Replacing, AReaderGetsOneVersionWhole) {
  const Values before = {{"a", "old a"}, {"b", "old b"}};
  const Values after = {{"a", "new a"}, {"b", "new b"}};
  const FaultySystem without_syncs(testing::NoFault);
  for (const auto& [name, format, entrance] :
       {std::tuple{"out", Format::kSafetensors, "out"},
        {"out", Format::kSafetensors, "out/model.safetensors.index.json"},
        {"out", Format::kDcp, "out"},
        {"out", Format::kDcp, "out/.metadata"},
        {"out.pt", Format::kTorch, "out.pt"}}) {
    const testing::TempFolder folder;
    const auto save = [path = folder / name, as = format](const Values& values) {
      testing::SaveAll(values, path, as);
    };
    std::set<Values> seen;
    for (int n = 0, opens = 1; opens >= n; ++n) {
      save(before);
      opens = 0;
      const FaultySystem system([&](std::string_view call) {
        if ((call == "open" || call == "pread") && opens++ == n) save(after);
        return 0;
      });
      seen.insert(ReadAll(folder / entrance));
    }
    EXPECT_THAT(seen, ::testing::UnorderedElementsAre(before, after)) << entrance;
  }
}

}  // namespace
}  // namespace tensorhaul
