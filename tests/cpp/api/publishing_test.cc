// Several writers and readers of one output at once.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include <condition_variable>
#include <future>
#include <latch>
#include <mutex>
#include <set>

#include "io/local/folder.h"
#include "io/local/folder_edits.h"
#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"

namespace tensorhaul {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AnyOf;
using ::testing::ElementsAre;
using testing::FailsWith;
using testing::FaultySystem;
using testing::ReadAll;
using testing::ReadFile;
using testing::SaveAll;
using testing::Values;
using testing::WriteFile;

// Two models whose files have the same names and sizes, and so would pass for each other.
class TwoModels : public ::testing::Test {
 protected:
  TwoModels() {
    for (const int i : {0, 1}) {
      SaveAll(ValuesOf(i), Source(i));
      WriteFile(Source(i) / "config.json", "{\"run\": " + std::to_string(i) + "}");
    }
  }

  static Values ValuesOf(int i) {
    return {{"a", "a" + std::to_string(i)}, {"b", "b" + std::to_string(i)}};
  }
  fs::path Source(int i) const { return sources / std::to_string(i); }

  // Checks that a folder holds one model's weights and config, and says whose.
  int WhoseFolder() const {
    const int i = ReadAll(out) == ValuesOf(1) ? 1 : 0;
    EXPECT_EQ(ReadAll(out), ValuesOf(i));
    EXPECT_THAT(ReadFile(out / "config.json"), ::testing::HasSubstr(std::to_string(i)));
    return i;
  }

  const FaultySystem without_syncs{testing::NoFault};
  const testing::TempFolder sources;
  const testing::TempFolder folder;
  const fs::path out = folder / "out";
};

class TwoWriters : public TwoModels {
 protected:
  // Both reach their last chance to cancel before either publishes. Returns those that succeeded.
  std::vector<int> Race(const fs::path& to, bool force) const {
    std::latch written(2);
    const auto convert = [&](int i) {
      bool arrived = false;
      const auto meet = [&](const Progress& progress) {
        const bool done = progress.total_bytes > 0 && progress.done_bytes == progress.total_bytes;
        if (done && !std::exchange(arrived, true)) written.arrive_and_wait();
        return true;
      };
      try {
        Convert(Source(i), to, {.max_shard_size = 1, .force = force, .job = {.progress = meet}});
        return true;
      } catch (const Error& error) {
        if (!arrived) written.count_down();
        EXPECT_EQ(error.kind(), ErrorKind::kExists) << error.what();
        return false;
      }
    };
    auto other = std::async(std::launch::async, convert, 1);
    std::vector<int> winners;
    if (convert(0)) winners.push_back(0);
    if (other.get()) winners.push_back(1);
    return winners;
  }

  static constexpr int kRaces = 25;
};

TEST_F(TwoWriters, WithoutForceExactlyOneSucceeds) {
  for (const auto fault : {testing::NoFault, testing::NoExchange}) {
    const FaultySystem system(fault);
    for (const fs::path& to : {out, folder / "out.safetensors"}) {
      for (int race = 0; race < kRaces; ++race) {
        const std::vector<int> winners = Race(to, false);
        ASSERT_EQ(winners.size(), 1);
        EXPECT_EQ(ReadAll(to), ValuesOf(winners[0]));
        EXPECT_THAT(io::ListFolder(folder.path()), ElementsAre(to.filename()));
        fs::remove_all(to);
      }
    }
  }
}

TEST_F(TwoWriters, WithForceTheOutputIsOneRunsWhole) {
  WriteFile(out / "notes.txt", "notes");
  fs::copy(Source(0), out);
  for (const auto fault : {testing::NoFault, testing::NoExchange, testing::NoFolderMoves}) {
    const FaultySystem system(fault);
    for (int race = 0; race < kRaces; ++race) {
      EXPECT_EQ(Race(out, true).size(), 2);
      WhoseFolder();
      EXPECT_EQ(ReadFile(out / "notes.txt"), "notes");
      EXPECT_THAT(io::ListFolder(folder.path()), ElementsAre("out"));
    }
  }
}

TEST_F(TwoWriters, PlainWeightsDoNotLandBesideAQuantizedModelsConfig) {
  const std::string bytes = "xy";
  const NamedTensor tensor{"a", {bytes.data(), DType::kU8, {2}}};
  bool written = false;
  const auto write_once = [&](const Progress&) {
    if (!std::exchange(written, true)) Convert(TENSORHAUL_ROOT "/samples/tiny-fp8", out);
    return true;
  };
  EXPECT_THAT([&] { Save({&tensor, 1}, out, {.job = {.progress = write_once}}); },
              FailsWith(ErrorKind::kExists, "another run"));
  EXPECT_EQ(ReadAll(out), ReadAll(TENSORHAUL_ROOT "/samples/tiny-fp8"));
}

class Refilling : public TwoModels {};

TEST_F(Refilling, AReaderGetsOneVersionOrAnError) {
  const auto refill = [&](int i) {
    const FaultySystem system(testing::NoFolderMoves);
    Convert(Source(i), out, {.max_shard_size = 1, .force = true});
  };
  std::set<Values> seen;
  for (int n = 0, calls = 1; calls >= n; ++n) {
    refill(0);
    calls = 0;
    const FaultySystem system([&](std::string_view call) {
      if ((call == "open" || call == "pread") && calls++ == n) refill(1);
      return 0;
    });
    seen.insert(ReadAll(out));
  }
  EXPECT_THAT(seen, ElementsAre(ValuesOf(0), ValuesOf(1)));
}

TEST_F(Refilling, AMountPointIsRecognisedAndRefilled) {
  constexpr int kNotAllowed = 77;
  fs::create_directories(sources / "mounted");
  fs::create_directory(out);
  EXPECT_FALSE(io::IsMountPoint(out));
  const pid_t child = fork();
  if (child == 0) {
    // A bind mount keeps the device number, so only the kernel knows of it.
    if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) != 0 ||
        mount((sources / "mounted").c_str(), out.c_str(), "", MS_BIND, nullptr) != 0) {
      _exit(kNotAllowed);
    }
    Convert(Source(1), out);
    _exit(io::IsMountPoint(out) ? 0 : 1);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  if (WEXITSTATUS(status) == kNotAllowed) GTEST_SKIP() << "mounting is not allowed here";
  EXPECT_EQ(status, 0);
  EXPECT_EQ(ReadAll(sources / "mounted"), ValuesOf(1));
}

TEST(WriteLease, OpeningWaitsUntilTheHolderGivesItUp) {
  const testing::TempFolder folder;
  const fs::path path = folder / "a.safetensors";
  const Values values = {{"a", "leased"}};
  SaveAll(values, path);
  const io::Descriptor holder = io::Descriptor::Open(path.c_str(), O_RDWR);
  if (fcntl(holder.get(), F_SETSIG, SIGURG) != 0 || fcntl(holder.get(), F_SETLEASE, F_WRLCK) != 0) {
    GTEST_SKIP() << "no leases here";
  }
  auto read = std::async(std::launch::async, [&] { return ReadAll(path); });
  EXPECT_EQ(read.wait_for(50ms), std::future_status::timeout);
  fcntl(holder.get(), F_SETLEASE, F_UNLCK);
  EXPECT_EQ(read.get(), values);
}

// An all-gather between threads, which gives too few messages once one of them has left.
class Meeting {
 public:
  static constexpr size_t kRanks = 3;

  std::vector<std::string> Gather(size_t round, int rank, const std::string& message) {
    std::unique_lock lock(mutex_);
    auto& messages = rounds_[round];
    messages[rank] = message;
    changed_.notify_all();
    changed_.wait(lock, [&] { return messages.size() == kRanks || one_left_; });
    std::vector<std::string> all;
    all.reserve(messages.size());
    for (const auto& [sender, text] : messages) all.push_back(text);
    return all;
  }

  void Leave() {
    const std::scoped_lock lock(mutex_);
    one_left_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<size_t, std::map<int, std::string>> rounds_;
  bool one_left_ = false;
};

class TeamFaults : public TwoModels {
 protected:
  // Returns how many ranks succeeded.
  size_t ConvertTogether(int i) const {
    Meeting meeting;
    const auto run = [&](int rank) {
      size_t round = 0;
      const auto gather = [&](const std::string& text) {
        return meeting.Gather(round++, rank, text);
      };
      try {
        Convert(Source(i), out,
                {.max_shard_size = 1, .force = true, .team = Team{rank, Meeting::kRanks, gather}});
        return true;
      } catch (const Error&) {
        meeting.Leave();
        return false;
      }
    };
    std::vector<std::future<bool>> ranks;
    ranks.reserve(Meeting::kRanks);
    for (size_t rank = 0; rank < Meeting::kRanks; ++rank) {
      ranks.push_back(std::async(std::launch::async, run, static_cast<int>(rank)));
    }
    return std::ranges::count_if(ranks, [](std::future<bool>& rank) { return rank.get(); });
  }
};

TEST_F(TeamFaults, WhicheverCallFailsTheRanksAgreeAndTheOutputIsWhole) {
  std::set<std::string_view> reported;
  for (int n = 0;; ++n) {
    SCOPED_TRACE(n);
    Convert(Source(0), out, {.force = true});
    EXPECT_THAT(io::ListFolder(folder.path()), ElementsAre("out"));
    size_t succeeded = 0;
    std::string_view call;
    {
      const testing::OneFault fault(n, ENOSPC);
      succeeded = ConvertTogether(1);
      call = fault.call();
    }
    EXPECT_THAT(succeeded, AnyOf(0, Meeting::kRanks));
    EXPECT_TRUE(WhoseFolder() == 1 || succeeded == 0);
    if (succeeded == 0) reported.insert(call);
    if (call.empty()) break;
  }
  EXPECT_THAT(reported, ::testing::IsSupersetOf({"open", "mkdir", "pread", "pwrite", "fsync"}));
  EXPECT_FALSE(reported.contains(""));
}

}  // namespace
}  // namespace tensorhaul
