// Breaks each system call in turn, under every writer, while it replaces an output.
#include <set>

#include "io/local/atomic_output.h"
#include "io/local/folder.h"
#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/activations.h"
#include "tensorhaul/shard.h"

namespace tensorhaul {
namespace {

namespace fs = std::filesystem;
using ::testing::AnyOf;
using testing::FaultySystem;
using testing::ReadAll;
using testing::Values;

struct Writer {
  std::string label;
  std::string name;
  bool is_folder;
  // Writes the old values or the new ones.
  std::function<void(const fs::path&, bool is_new)> write;
};

void PrintTo(const Writer& writer, std::ostream* stream) { *stream << writer.label; }

constexpr const char* kSource = TENSORHAUL_ROOT "/tests/data/safetensors-v1/folder";

ConvertOptions Options(bool is_new, std::optional<Format> format = {}) {
  return {.format = format,
          .dtype = is_new ? DType::kF16 : DType::kF32,
          .max_shard_size = 1,
          .force = true};
}

auto Converting(Format format) {
  return [=](const fs::path& to, bool is_new) { Convert(kSource, to, Options(is_new, format)); };
}

auto Saving(Format format) {
  return [=](const fs::path& to, bool is_new) {
    // The shards' names differ too.
    testing::SaveAll(is_new ? Values{{"a", "new"}, {"b", "newer"}} : Values{{"a", "old"}}, to,
                     format);
  };
}

void Quantizing(const fs::path& to, bool is_new) {
  ConvertOptions options = Options(is_new);
  if (is_new) options.quantize = Quantization::kFp8;
  options.include = {"model.layers.0.self_attn.k_proj.*"};
  Convert(TENSORHAUL_ROOT "/samples/tiny-fp8", to, options);
}

void Cutting(const fs::path& to, bool is_new) {
  Shard(kSource, to, {{is_new ? 2 : 3}, {"tp"}, {{"*", {Placement::Shard(0)}}}}, Options(is_new));
}

void Recording(const fs::path& to, bool is_new) {
  ActivationWriter writer(to);
  for (const char* row : {"first", is_new ? "newer" : "older"}) {
    writer.Append({row, DType::kU8, {1, 5}});
  }
  writer.Commit();
}

class WriteFaults : public ::testing::TestWithParam<Writer> {
 protected:
  void SetUp() override {
    Write();
    new_values_ = ReadAll(target_);
    Reset();
    old_values_ = ReadAll(target_);
    ASSERT_NE(old_values_, new_values_);
  }

  void TearDown() override { fs::current_path(current_); }

  void Write() const { GetParam().write(target_, true); }

  void Reset() const {
    GetParam().write(target_, false);
    if (!GetParam().is_folder || io::Exists(target_ / ".git")) return;
    testing::WriteFile(target_ / "notes.txt", "notes");
    testing::WriteFile(target_ / ".git/HEAD", "head");
  }

  // Checks that the target is whole and that nothing else is left, and says which one it is.
  bool IsNew() const {
    const Values values = ReadAll(target_);
    EXPECT_THAT(values, AnyOf(old_values_, new_values_));
    EXPECT_THAT(io::ListFolder(folder_.path()), ::testing::ElementsAre(GetParam().name));
    if (GetParam().is_folder) {
      EXPECT_EQ(testing::ReadFile(target_ / "notes.txt"), "notes");
      EXPECT_EQ(testing::ReadFile(target_ / ".git/HEAD"), "head");
      EXPECT_THAT(io::ListFolder(target_),
                  ::testing::Not(::testing::Contains(::testing::HasSubstr(".recovered"))));
      EXPECT_TRUE(std::ranges::none_of(io::ListFolder(target_), io::IsWorkFolderName));
    }
    return values == new_values_;
  }

  void FailEachCall(int error) const {
    std::set<std::string_view> reported;
    for (int n = 0;; ++n) {
      std::string_view call;
      bool threw = false;
      {
        const testing::OneFault fault(n, error);
        try {
          Write();
        } catch (const Error& failure) {
          EXPECT_EQ(failure.system_error(), error) << failure.what();
          reported.insert(fault.call());
          threw = true;
        }
        call = fault.call();
      }
      SCOPED_TRACE(std::string(call) + " " + std::to_string(n));
      // Only opening a folder or a lock, and closing what was not written, may fail unnoticed.
      EXPECT_TRUE(threw || call.empty() || call == "open" || call == "close");
      const bool is_new = IsNew();
      EXPECT_TRUE(is_new || threw);
      if (call.empty()) break;
      if (is_new) Reset();
    }
    EXPECT_THAT(reported, ::testing::IsSupersetOf({"open", "mkdir", "pwrite", "fsync", "close"}));
  }

  // Returns how often a reader was refused before the next run had recovered the target.
  int KillAtEachCall(int (*fault)(std::string_view)) const {
    int refusals = 0;
    std::set<bool> outcomes;
    for (int n = 0; testing::KilledAtCall(n, fault, [&] { Write(); }); ++n) {
      SCOPED_TRACE(n);
      try {
        EXPECT_THAT(ReadAll(target_), AnyOf(old_values_, new_values_));
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), ::testing::HasSubstr("or was killed at it"));
        ++refusals;
      }
      io::AtomicOutput::Recover(target_);
      const bool is_new = IsNew();
      outcomes.insert(is_new);
      if (is_new) Reset();
    }
    EXPECT_TRUE(IsNew());
    EXPECT_EQ(outcomes.size(), 2);
    return refusals;
  }

  const fs::path& target() const { return target_; }

 private:
  FaultySystem without_syncs_{testing::NoFault};
  fs::path current_ = fs::current_path();
  testing::TempFolder folder_;
  fs::path target_ = folder_ / GetParam().name;
  Values old_values_;
  Values new_values_;
};

TEST_P(WriteFaults, AFullDiskLeavesTheOldOrTheNewOutput) { FailEachCall(ENOSPC); }

TEST_P(WriteFaults, AFailingDiskLeavesTheOldOrTheNewOutput) { FailEachCall(EIO); }

TEST_P(WriteFaults, InterruptedAndShortCallsChangeNothing) {
  testing::InterruptingSystem system;
  Write();
  EXPECT_GT(system.interruptions(), 10);
  EXPECT_TRUE(IsNew());
}

TEST_P(WriteFaults, APlainFileSystemIsEnough) {
  std::atomic<int> refused = 0;
  const FaultySystem system([&](std::string_view call) {
    if (call != "renameat2" && call != "fallocate" && call != "fsync") return 0;
    ++refused;
    return call == "fallocate" ? EOPNOTSUPP : EINVAL;
  });
  Write();
  EXPECT_TRUE(IsNew());
  EXPECT_GT(refused, 0);
}

TEST_P(WriteFaults, AKilledRunLeavesTheOldOrTheNewOutput) {
  EXPECT_EQ(KillAtEachCall(testing::NoFault), 0);
}

class FolderFaults : public WriteFaults {};

TEST_P(FolderFaults, WithoutExchangeTheNextRunRecovers) {
  EXPECT_EQ(KillAtEachCall(testing::NoExchange), 1);
}

TEST_P(FolderFaults, InAFolderThatCannotMoveTheNextRunRecovers) {
  EXPECT_GT(KillAtEachCall(testing::NoFolderMoves), 1);
}

TEST_P(FolderFaults, InTheCurrentFolderTheNextRunRecovers) {
  fs::current_path(target());
  EXPECT_GT(KillAtEachCall(testing::NoFault), 1);
  EXPECT_TRUE(fs::equivalent(".", target()));
}

// All folders are published alike, so two stand for all on the lesser file systems.
std::vector<Writer> FolderWriters() {
  return {{"convert_folder", "out", true, Converting(Format::kSafetensors)},
          {"save_dcp", "out", true, Saving(Format::kDcp)}};
}

std::vector<Writer> AllWriters() {
  std::vector<Writer> writers = FolderWriters();
  writers.insert(
      writers.end(),
      {{"convert_safetensors", "out.safetensors", false, Converting(Format::kSafetensors)},
       {"convert_torch", "out.pt", false, Converting(Format::kTorch)},
       {"convert_dcp", "out", true, Converting(Format::kDcp)},
       {"shard", "out", true, Cutting},
       {"quantize", "out.safetensors", false, Quantizing},
       {"save_safetensors", "out.safetensors", false, Saving(Format::kSafetensors)},
       {"save_folder", "out", true, Saving(Format::kSafetensors)},
       {"save_torch", "out.pt", false, Saving(Format::kTorch)},
       {"activations", "out.pkl", false, Recording}});
  return writers;
}

INSTANTIATE_TEST_SUITE_P(Writers, WriteFaults, ::testing::ValuesIn(AllWriters()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Writers, FolderFaults, ::testing::ValuesIn(FolderWriters()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tensorhaul
