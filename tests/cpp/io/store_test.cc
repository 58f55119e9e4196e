// Every format reads and writes the same bytes on any store.
#include "io/store.h"

#include "io/memory_store.h"
#include "support/checkpoints.h"
#include "support/faulty_system.h"
#include "support/helpers.h"
#include "tensorhaul/shard.h"
#include "tensorhaul/verify.h"

namespace tensorhaul {
namespace {

namespace fs = std::filesystem;
using testing::FailsWith;
using testing::ReadAll;
using testing::Values;

// Each file's bytes by its relative name, which is empty for a lone file.
Values FilesIn(const io::Location& path, const std::string& prefix = "") {
  if (path.IsFile()) return {{prefix, path.Open()->ReadAll(1 << 30)}};
  Values files;
  for (const std::string& name : path.List()) {
    files.merge(FilesIn(path / name, (fs::path(prefix) / name).string()));
  }
  return files;
}

void Upload(const Values& files, const io::Location& to) {
  const auto output = to.store().Begin(
      to.key(), files.contains("") ? io::Output::Kind::kFile : io::Output::Kind::kFolder);
  for (const auto& [name, bytes] : files) {
    const auto file = output->Create(name);
    file->WriteAt(0, io::AsBytes(bytes));
    file->Finish();
  }
  output->Publish({});
}

class FormatContract : public ::testing::TestWithParam<const char*> {
 protected:
  FormatContract() { Upload(FilesIn(io::Locate(local)), io::Locate(in_memory)); }

  const io::ScopedMount mount{"memory/", io::MakeMemoryStore()};
  const fs::path local = fs::path(TENSORHAUL_ROOT "/tests/data") / GetParam();
  const fs::path in_memory = "memory/" / local.filename();
  const testing::TempFolder folder;
};

TEST_P(FormatContract, ReadsTheSameValuesWithoutASystemCall) {
  const Values expected = ReadAll(local);
  const std::string report = Verify(local).Report();
  ASSERT_FALSE(expected.empty());
  const testing::FaultySystem no_disk([](std::string_view) { return EIO; });
  EXPECT_EQ(ReadAll(in_memory), expected);
  EXPECT_EQ(Verify(in_memory).Report(), report);
}

TEST_P(FormatContract, WritesTheSameBytes) {
  const testing::FaultySystem without_syncs(testing::NoFault);
  const auto expect_same = [&](const std::string& name, const auto& write) {
    write(local, folder / name);
    write(in_memory, "memory/out/" + name);
    EXPECT_EQ(FilesIn(io::Locate("memory/out/" + name)), FilesIn(io::Locate(folder / name)))
        << name;
  };
  for (const auto& [name, format] : {std::pair{"a.safetensors", Format::kSafetensors},
                                     {"folder", Format::kSafetensors},
                                     {"a.pt", Format::kTorch},
                                     {"dcp", Format::kDcp}}) {
    const ConvertOptions options{.format = format, .max_shard_size = 100};
    expect_same(name,
                [&](const fs::path& from, const fs::path& to) { Convert(from, to, options); });
  }
  expect_same("shards", [](const fs::path& from, const fs::path& to) {
    Shard(from, to, {{2}, {"tp"}, {{"*", {Placement::Replicate()}}}});
  });
}

INSTANTIATE_TEST_SUITE_P(KeptFiles, FormatContract,
                         ::testing::Values("safetensors-v1/quantized.safetensors",
                                           "safetensors-v1/folder", "sharded-v1", "torch-v1.pt",
                                           "dcp-v1", "fp8-v1/dcp", "fp8-v1/sharded",
                                           "foreign/zip.pt", "foreign/legacy.pt",
                                           "foreign/deflated.pt", "foreign/dcp", "foreign/dcp-zstd",
                                           "foreign/pieces", "foreign/ranks"));

TEST(MemoryStore, ReplacesACheckpointByTheSameRules) {
  const io::ScopedMount mount("memory/", io::MakeMemoryStore());
  const Values before = {{"a", "old"}, {"b", "older"}};
  const Values after = {{"c", "new"}};
  testing::SaveAll(before, "memory/out");
  testing::SaveAll(after, "memory/source.pt");
  Upload({{"", "notes"}}, io::Locate("memory/out/notes.txt"));
  EXPECT_THAT([] { Convert("memory/source.pt", "memory/out"); },
              FailsWith(ErrorKind::kExists, "--force"));
  EXPECT_EQ(ReadAll("memory/out"), before);
  Convert("memory/source.pt", "memory/out", {.force = true});
  EXPECT_EQ(ReadAll("memory/out"), after);
  EXPECT_THAT(io::Locate("memory/out").List(),
              ::testing::AllOf(::testing::Contains("notes.txt"),
                               ::testing::Each(::testing::Not(::testing::HasSubstr("-of-")))));
  EXPECT_THAT([] { Convert("memory/out", "memory/out", {.force = true}); },
              FailsWith(ErrorKind::kExists, "contains the source"));
}

}  // namespace
}  // namespace tensorhaul
