// Breaks each system call in turn, under every writer and reader.
#include <sys/wait.h>
#include <unistd.h>

#include <map>

#include "io/folder.h"
#include "io/staging.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/convert.h"

namespace tensorhaul {
namespace {

namespace fs = std::filesystem;
using testing::FailsWith;
using testing::FaultySystem;
using Values = std::map<std::string, std::string>;

struct Output {
  std::string label;
  std::string name;
  bool is_folder;
  std::function<void(ConvertOptions&)> adjust = [](ConvertOptions&) {};
};

void PrintTo(const Output& output, std::ostream* stream) { *stream << output.label; }

Values ReadAll(const fs::path& path) {
  const Checkpoint checkpoint = Checkpoint::Open(path);
  Values values;
  for (const TensorInfo& info : checkpoint.tensors()) {
    const Tensor tensor = checkpoint.Load(info.name);
    values[info.name].assign(static_cast<const char*>(tensor.data()), tensor.size_bytes());
  }
  return values;
}

class Faults : public ::testing::TestWithParam<Output> {
 protected:
  void SetUp() override {
    Write(true);
    new_values_ = ReadAll(target_);
    Reset();
    old_values_ = ReadAll(target_);
    ASSERT_NE(old_values_, new_values_);
  }

  void Write(bool is_new) const {
    ConvertOptions options;
    options.include = {"model.layers.0.mlp.*"};
    options.dtype = is_new ? DType::kF16 : DType::kBF16;
    options.max_shard_size = 150'000;
    options.force = true;
    GetParam().adjust(options);
    Convert(TENSORHAUL_ROOT "/samples/tiny-fp8", target_, options);
  }

  void Reset() const {
    Write(false);
    if (!GetParam().is_folder) return;
    testing::WriteFile(target_ / "notes.txt", "notes");
    testing::WriteFile(target_ / ".git/HEAD", "head");
  }

  // Checks that the target is whole and that nothing else is left, and says which one it is.
  bool IsNew() const {
    const Values values = ReadAll(target_);
    EXPECT_TRUE(values == old_values_ || values == new_values_);
    EXPECT_THAT(io::ListFolder(folder_.path()), ::testing::ElementsAre(GetParam().name));
    if (GetParam().is_folder) {
      EXPECT_EQ(testing::ReadFile(target_ / "notes.txt"), "notes");
      EXPECT_EQ(testing::ReadFile(target_ / ".git/HEAD"), "head");
      EXPECT_TRUE(std::ranges::none_of(io::ListFolder(target_), io::IsWorkFolderName));
    }
    return values == new_values_;
  }

  // Ends a child process at each call in turn. `lacks` is a call that the file system refuses.
  void KillAtEachCall(std::string_view lacks, bool whole_at_once) const {
    for (int n = 0;; ++n) {
      const pid_t child = fork();
      if (child == 0) {
        std::atomic<int> calls = 0;
        const FaultySystem system([&](std::string_view call) {
          if (call != "pread" && call != "fstat" && call != "close" && calls++ == n) _exit(1);
          return call == lacks ? EINVAL : 0;
        });
        Write(true);
        _exit(0);
      }
      int status = 0;
      ASSERT_EQ(waitpid(child, &status, 0), child);
      ASSERT_TRUE(WIFEXITED(status));
      if (whole_at_once) {
        EXPECT_THAT(ReadAll(target_), ::testing::AnyOf(old_values_, new_values_)) << n;
      }
      io::Staging::Recover(target_);
      if (WEXITSTATUS(status) == 0) {
        EXPECT_TRUE(IsNew());
        EXPECT_GT(n, 8);
        return;
      }
      if (IsNew()) Reset();
    }
  }

  const fs::path& target() const { return target_; }
  const Values& old_values() const { return old_values_; }

 private:
  testing::TempFolder folder_;
  fs::path target_ = folder_ / GetParam().name;
  Values old_values_;
  Values new_values_;
};

TEST_P(Faults, AFailedCallLeavesTheOldOrTheNewOutput) {
  int failures = 0;
  for (int n = 0;; ++n) {
    std::atomic<int> calls = 0;
    const int injected = n % 2 == 0 ? ENOSPC : EIO;
    bool threw = false;
    try {
      const FaultySystem system([&](std::string_view) { return calls++ == n ? injected : 0; });
      Write(true);
    } catch (const Error& error) {
      EXPECT_EQ(error.system_error(), injected) << error.what();
      threw = true;
      ++failures;
    }
    const bool is_new = IsNew();
    EXPECT_TRUE(is_new || threw) << n;
    if (calls <= n) break;
    if (is_new) Reset();
  }
  EXPECT_GT(failures, 15);
}

TEST_P(Faults, AFailedCallNeverGivesWrongValues) {
  int failures = 0;
  for (int n = 0;; ++n) {
    std::atomic<int> calls = 0;
    try {
      const FaultySystem system([&](std::string_view) { return calls++ == n ? EIO : 0; });
      EXPECT_EQ(ReadAll(target()), old_values()) << n;
    } catch (const Error& error) {
      EXPECT_EQ(error.system_error(), EIO) << error.what();
      ++failures;
    }
    if (calls <= n) break;
  }
  EXPECT_GT(failures, 5);
}

TEST_P(Faults, InterruptedAndShortCallsChangeNothing) {
  std::atomic<int> calls = 0;
  const FaultySystem system(
      [&](std::string_view) { return calls++ % 2 == 0 ? EINTR : FaultySystem::kShort; });
  Write(true);
  EXPECT_TRUE(IsNew());
  EXPECT_GT(calls, 50);
}

TEST_P(Faults, APlainFileSystemIsEnough) {
  std::atomic<int> refused = 0;
  const FaultySystem system([&](std::string_view call) {
    if (call != "renameat2" && call != "fallocate" && call != "open direct") return 0;
    ++refused;
    return call == "fallocate" ? EOPNOTSUPP : EINVAL;
  });
  Write(true);
  EXPECT_TRUE(IsNew());
  EXPECT_GT(refused, 0);
}

TEST_P(Faults, AKilledRunLeavesTheOldOrTheNewOutput) { KillAtEachCall("", true); }

TEST_P(Faults, WithoutExchangeTheNextRunRecovers) {
  KillAtEachCall("renameat2", !GetParam().is_folder);
}

TEST_P(Faults, InTheCurrentFolderTheNextRunRecovers) {
  const fs::path before = fs::current_path();
  fs::current_path(GetParam().is_folder ? target() : target().parent_path());
  KillAtEachCall("", !GetParam().is_folder);
  EXPECT_TRUE(fs::equivalent(".", GetParam().is_folder ? target() : target().parent_path()));
  fs::current_path(before);
}

INSTANTIATE_TEST_SUITE_P(Formats, Faults,
                         ::testing::Values(Output{"safetensors", "out.safetensors", false},
                                           Output{"folder", "out", true}),
                         ::testing::PrintToStringParamName());

TEST(Staging, ReportsALackOfSpaceBeforeWriting) {
  const testing::TempFolder folder;
  const io::Staging staging(folder / "out", io::Staging::Kind::kFile);
  EXPECT_THAT([&] { staging.RequireSpace(int64_t{1} << 60); },
              FailsWith(ErrorKind::kIo, "not enough disk space"));
}

TEST(Staging, LeavesALiveRunAlone) {
  const testing::TempFolder folder;
  io::Staging live(folder / "out", io::Staging::Kind::kFile);
  io::OutputFile file = live.Create();
  io::Staging::Recover(folder / "out");
  file.Finish();
  live.Publish();
  EXPECT_THAT(io::ListFolder(folder.path()), ::testing::ElementsAre("out"));
}

}  // namespace
}  // namespace tensorhaul
