// What becomes of a folder's files when others use it during a run, or after a killed one.
#include <set>

#include "io/local/atomic_output.h"
#include "io/local/folder.h"
#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/shard.h"

namespace tensorhaul {
namespace {

namespace fs = std::filesystem;
using io::AtomicOutput;
using ::testing::ElementsAre;
using testing::FailsWith;
using testing::FaultySystem;
using testing::ReadAll;
using testing::ReadFile;
using testing::SaveAll;
using ::testing::StartsWith;
using testing::Values;
using testing::WriteFile;

class Recovery : public ::testing::Test {
 protected:
  Recovery() { Reset(); }

  void Reset() const {
    for (const auto& name : Entries()) fs::remove_all(folder / name);
    SaveAll(before, out);
    WriteFile(out / "logs/first", "first");
  }

  // Kills a save ever later, from call `n` on, until it leaves the state that `reached` looks for.
  // Returns the call that did.
  int KillWhere(int (*fault)(std::string_view), const std::function<bool()>& reached,
                int n = 0) const {
    for (;; ++n) {
      Reset();
      if (!testing::KilledAtCall(n, fault, [&] { SaveAll(after, out); })) {
        throw std::logic_error("no kill leaves that state");
      }
      if (reached()) return n;
    }
  }

  int KillBetweenRenames(int n = 0) const {
    return KillWhere(testing::NoExchange, [&] { return !io::Exists(out); }, n);
  }

  int KillAfterExchange(int n = 0) const {
    return KillWhere(testing::NoFault, [&] { return !io::Exists(out / "logs"); }, n);
  }

  std::vector<std::string> Entries() const { return io::ListFolder(folder.path()); }

  const FaultySystem without_syncs{testing::NoFault};
  const Values before = {{"a", "old"}};
  const Values after = {{"a", "new"}, {"b", "newer"}};
  const testing::TempFolder folder;
  const fs::path out = folder / "out";
};

TEST_F(Recovery, ARestartedJobThatMakesTheFolderAgainGetsItsCheckpointBack) {
  KillBetweenRenames();
  fs::create_directory(out);
  EXPECT_THAT([&] { ReadAll(out); }, FailsWith(ErrorKind::kCorrupt, "checkpoint is whole in"));
  AtomicOutput::Recover(out);
  EXPECT_EQ(ReadAll(out), before);
  EXPECT_EQ(ReadFile(out / "logs/first"), "first");
  EXPECT_THAT(Entries(), ElementsAre("out"));
}

TEST_F(Recovery, AFolderWhosePlaceWasTakenIsSetAside) {
  KillBetweenRenames();
  WriteFile(out / "train.log", "restarted");
  AtomicOutput::Recover(out);
  ASSERT_THAT(Entries(), ElementsAre("out", StartsWith("out.recovered-")));
  EXPECT_EQ(ReadAll(folder / Entries()[1]), before);
  EXPECT_THAT(io::ListFolder(out), ElementsAre("train.log"));
}

TEST_F(Recovery, AnEntryWhosePlaceWasTakenIsSetAside) {
  KillAfterExchange();
  WriteFile(out / "logs/second", "second");
  AtomicOutput::Recover(out);
  ASSERT_THAT(Entries(), ElementsAre("out", StartsWith("out.recovered-")));
  EXPECT_EQ(ReadFile(folder / Entries()[1] / "logs/first"), "first");
  EXPECT_EQ(ReadFile(out / "logs/second"), "second");
  EXPECT_EQ(ReadAll(out), after);
}

TEST_F(Recovery, RemovingTheOutputDoesNotBlockLaterRuns) {
  KillAfterExchange();
  fs::remove_all(out);
  SaveAll(after, out);
  EXPECT_EQ(ReadAll(out), after);
  EXPECT_THAT(Entries(), ElementsAre("out", StartsWith("out.recovered-")));
}

TEST_F(Recovery, ASubfolderThatCannotBeMovedStaysWhereItIs) {
  constexpr uid_t kNobody = 65534;
  for (const fs::path& path : {folder.path(), out}) fs::permissions(path, fs::perms::all);
  fs::permissions(out / "logs", fs::perms::owner_write, fs::perm_options::remove);
  testing::KilledAtCall(-1, testing::NoFault, [&] {
    if (geteuid() == 0 && setuid(kNobody) != 0) throw std::runtime_error("still root");
    SaveAll(after, out);
  });
  EXPECT_EQ(ReadAll(out), after);
  EXPECT_EQ(ReadFile(out / "logs/first"), "first");
  EXPECT_THAT(Entries(), ElementsAre("out"));
  fs::permissions(out / "logs", fs::perms::owner_write, fs::perm_options::add);
}

TEST_F(Recovery, RefillingYieldsToACheckpointThatWasWrittenLater) {
  const fs::path index = out / "model.safetensors.index.json";
  KillWhere(testing::NoFolderMoves, [&] { return !io::Exists(index); });
  WriteFile(index, "another tool's");
  fs::last_write_time(index, fs::last_write_time(index) + std::chrono::seconds(1));
  AtomicOutput::Recover(out);
  EXPECT_EQ(ReadFile(index), "another tool's");
  const std::vector<std::string> entries = io::ListFolder(out);
  ASSERT_THAT(entries.back(), StartsWith("out.recovered-"));
  EXPECT_EQ(ReadAll(out / entries.back()), after);
}

TEST_F(Recovery, RecoveryItselfMayBeKilled) {
  for (const bool exchanged : {false, true}) {
    bool killed = true;
    for (int n = 0, call = 0; killed; ++n) {
      call = exchanged ? KillAfterExchange(call) : KillBetweenRenames(call);
      killed = testing::KilledAtCall(n, testing::NoFault, [&] { AtomicOutput::Recover(out); });
      EXPECT_TRUE(killed || n > 2);
      AtomicOutput::Recover(out);
      EXPECT_EQ(ReadAll(out), exchanged ? after : before);
      EXPECT_EQ(ReadFile(out / "logs/first"), "first");
      EXPECT_THAT(Entries(), ElementsAre("out"));
    }
  }
}

TEST_F(Recovery, ARunClearsItsDeadNeighboursUnlessTheyWerePublishing) {
  KillWhere(testing::NoFault,
            [&] { return Entries().size() > 1 && io::Exists(folder / Entries()[0] / "new"); });
  SaveAll(after, folder / "other.pt");
  EXPECT_THAT(Entries(), ElementsAre("other.pt", "out"));
  KillBetweenRenames();
  SaveAll(after, folder / "other.pt");
  AtomicOutput::Recover(out);
  EXPECT_EQ(ReadAll(out), before);
}

TEST_F(Recovery, ALiveRunIsLeftAlone) {
  AtomicOutput live(folder / "file", AtomicOutput::Kind::kFile);
  const auto file = live.Create({});
  AtomicOutput::Recover(folder / "file");
  SaveAll(after, out);
  file->Finish();
  live.Publish({});
  EXPECT_THAT(Entries(), ElementsAre("file", "out"));
}

// Other ranks write their own files into a checkpoint's folder while rank 0 saves the model.
TEST_F(Recovery, FilesThatOthersWriteDuringASaveAreKept) {
  for (const auto fault : {testing::NoFault, testing::NoExchange, testing::NoFolderMoves}) {
    Reset();
    std::vector<fs::path> written;
    {
      const FaultySystem system([&](std::string_view call) {
        if (call != "pwrite" && call != "close" && io::Exists(out)) {
          WriteFile(written.emplace_back(out / std::to_string(written.size())), "state");
        }
        return fault(call);
      });
      SaveAll(after, out);
    }
    EXPECT_GT(written.size(), 20);
    for (const fs::path& path : written) EXPECT_EQ(ReadFile(path), "state") << path;
    EXPECT_THAT(Entries(), ElementsAre("out"));
  }
}

TEST_F(Recovery, AnOutputThatAppearsDuringARunIsReplacedOnlyWithForce) {
  for (const char* name : {"late", "late.pt"}) {
    bool written = false;
    const auto write_once = [&](const Progress&) {
      if (!std::exchange(written, true)) SaveAll(after, folder / name);
      return true;
    };
    EXPECT_THAT([&] { Convert(out, folder / name, {.job = {.progress = write_once}}); },
                FailsWith(ErrorKind::kExists, "--force"));
    EXPECT_EQ(ReadAll(folder / name), after);
  }
}

TEST_F(Recovery, TheWaitForAnotherWriterCanBeCancelled) {
  AtomicOutput other(folder / "late", AtomicOutput::Kind::kFolder);
  other.Create("notes")->Finish();
  const auto convert_meanwhile = [&] {
    // The first report of all bytes comes before the wait.
    int reports = 0;
    const auto stop_waiting = [&](const Progress& progress) {
      return progress.total_bytes == 0 || progress.done_bytes < progress.total_bytes ||
             ++reports < 4;
    };
    EXPECT_THAT([&] { Convert(out, folder / "late", {.job = {.progress = stop_waiting}}); },
                FailsWith(ErrorKind::kCancelled, "cancelled"));
    return io::EntryNames();
  };
  other.Publish({.check = convert_meanwhile});
  EXPECT_THAT(Entries(), ElementsAre("late", "out"));
  EXPECT_THAT(io::ListFolder(folder / "late"), ElementsAre("notes"));
}

// NFS and FUSE keep a removed file in its folder, under another name, for as long as it is open.
TEST_F(Recovery, TheWorkFolderIsRemovedOnlyOnceItsLockIsClosed) {
  AtomicOutput atomic_output(folder / "file", AtomicOutput::Kind::kFile);
  atomic_output.Create({})->Finish();
  const FaultySystem system([&](std::string_view) {
    EXPECT_TRUE(io::IsFolder(atomic_output.token()));
    return 0;
  });
  atomic_output.Publish({});
  EXPECT_THAT(Entries(), ElementsAre("file", "out"));
}

TEST_F(Recovery, EverythingIsSyncedBeforeItIsPublished) {
  std::vector<std::string_view> calls;
  const FaultySystem system([&](std::string_view call) {
    if (call == "pwrite" || call == "fsync" || call == "rename") calls.push_back(call);
    return 0;
  });
  AtomicOutput atomic_output(folder / "new/file", AtomicOutput::Kind::kFile);
  const auto file = atomic_output.Create({});
  file->WriteAt(0, std::as_bytes(std::span("data")));
  file->Finish();
  atomic_output.Publish({});
  // The new parent's entry, the file, and the file's entry.
  EXPECT_THAT(calls, ElementsAre("fsync", "pwrite", "fsync", "rename", "fsync"));
}

// Notes which files and folders of a new output have changed since their last sync.
class SyncLedger final : public io::System {
 public:
  explicit SyncLedger(fs::path target) : target_(std::move(target)) {}

  ssize_t Pwrite(int fd, const void* data, size_t size, off_t offset) override {
    if (const fs::path path = PathOf(fd); path.parent_path().filename() == "new") {
      if (written_.insert(path).second) unsynced_.insert(path.parent_path());
      unsynced_.insert(path);
    }
    return System::Pwrite(fd, data, size, offset);
  }
  int Fsync(int fd) override {
    unsynced_.erase(PathOf(fd));
    return 0;
  }
  int Rename(const char* from, const char* to, unsigned flags) override {
    if (to == target_) {
      EXPECT_THAT(unsynced_, ::testing::IsEmpty());
      published_files_ += std::exchange(written_, {}).size();
    }
    return System::Rename(from, to, flags);
  }

  size_t published_files() const { return published_files_; }

 private:
  static fs::path PathOf(int fd) { return fs::read_symlink("/proc/self/fd/" + std::to_string(fd)); }

  fs::path target_;
  std::set<fs::path> written_;
  std::set<fs::path> unsynced_;
  size_t published_files_ = 0;
  io::ScopedSystem installed_{*this};
};

TEST_F(Recovery, EveryFileOfAFolderIsSyncedBeforeItIsPublished) {
  const auto files_published_by = [&](const std::function<void()>& write) {
    SyncLedger ledger(fs::canonical(out));
    write();
    return ledger.published_files();
  };
  EXPECT_EQ(files_published_by([&] { SaveAll(after, out); }), 3);
  EXPECT_GE(files_published_by([&] { SaveAll(after, out, Format::kDcp); }), 2);
  SaveAll(after, folder / "source");
  EXPECT_EQ(files_published_by([&] {
              Shard(folder / "source", out, {{2}, {"tp"}, {{"*", {Placement::Shard(0)}}}},
                    {.force = true});
            }),
            2);
}

TEST_F(Recovery, TheOldOutputStaysUntilTheExchangeIsSynced) {
  {
    bool exchanged = false;
    const FaultySystem failing([&](std::string_view call) {
      exchanged = exchanged || call == "renameat2";
      return exchanged && call == "fsync" ? EIO : 0;
    });
    fs::remove_all(out / "logs");
    EXPECT_THAT([&] { SaveAll(after, out); }, FailsWith(ErrorKind::kIo, "Input/output error"));
  }
  EXPECT_EQ(ReadAll(folder / Entries().at(0) / "new"), before);
  AtomicOutput::Recover(out);
  EXPECT_EQ(ReadAll(out), after);
  EXPECT_THAT(Entries(), ElementsAre("out"));
}

}  // namespace
}  // namespace tensorhaul
