#include "tensorhaul/internal/rank_save.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <numeric>
#include <set>

#include "io/local/folder.h"
#include "support/faulty_system.h"
#include "support/helpers.h"

namespace tensorhaul::internal {
namespace {

constexpr int64_t kRanks = 3;
// A rank's shard is large enough to be written past the page cache.
constexpr int64_t kRows = 300;
constexpr int64_t kColumns = 711;

// Carries parcels between threads.
class Post {
 public:
  Exchange For(int64_t rank) {
    return [this, rank](std::span<const Parcel> sent, std::span<const Parcel> received) {
      std::unique_lock lock(mutex_);
      for (const auto& [to, bytes] : sent)
        boxes_[{rank, to}].emplace_back(bytes.begin(), bytes.end());
      arrived_.notify_all();
      for (const Parcel& parcel : received) {
        auto& box = boxes_[{parcel.rank, rank}];
        arrived_.wait(lock, [&] { return !box.empty(); });
        ASSERT_EQ(box.front().size(), parcel.bytes.size());
        std::ranges::copy(box.front(), parcel.bytes.begin());
        box.pop_front();
      }
    };
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::pair<int64_t, int64_t>, std::deque<std::vector<std::byte>>> boxes_;
};

class RankSaves : public ::testing::Test {
 protected:
  RankSaves() { std::iota(numbers.begin(), numbers.end(), 0); }

  // "0" is cut by rows and "1" by columns. Both count up from `first`.
  std::unique_ptr<RankSave> PartOf(int64_t rank, Format format, int32_t first) const {
    RankSave::Input input{.tree = Value::Dict(),
                          .destination = out,
                          .options = {format},
                          .rank = rank,
                          .ranks = kRanks};
    for (const int64_t dim : {0, 1}) {
      const std::string name = std::to_string(dim);
      const Selection part =
          Sharding({kRanks}, {Placement::Shard(dim)}, rank).Intervals({kRows, kColumns});
      HeldTensor& held =
          input.held.emplace_back(name, DType::kI32, Dims{kRows, kColumns}, part, Copies{});
      const int32_t* start = &numbers[first + (part[0][0].start * kColumns) + part[1][0].start];
      held.Bind(ConstTensorView{start, DType::kI32, SelectedShape(part), {kColumns, 1}});
      input.views.emplace_back(name, held.view());
      input.tree.Add(Value::String(name), Value::TensorNamed(name));
    }
    return std::make_unique<RankSave>(std::move(input));
  }

  void SaveTogether(Format format, int32_t first) const {
    std::vector<std::unique_ptr<RankSave>> ranks;
    for (int64_t rank = 0; rank < kRanks; ++rank) {
      ranks.push_back(PartOf(rank, format, first));
      ranks[0]->AddManifest(ranks[rank]->Manifest());
    }
    std::vector<std::string> messages = ranks[0]->Questions();
    for (int64_t rank = 0; rank < kRanks; ++rank)
      messages[rank] = ranks[rank]->Answer(messages[rank]);
    messages = ranks[0]->Orders(messages);
    for (int64_t rank = 0; rank < kRanks; ++rank) ranks[rank]->Accept(messages[rank]);

    Post post;
    std::atomic<bool> one_has_failed = false;
    const auto run = [&](int64_t rank) {
      const auto goes_on = [&](const Progress&) { return rank > 0 || !one_has_failed; };
      try {
        ranks[rank]->Run(post.For(rank), {.threads = 2, .progress = goes_on});
      } catch (const Error&) {
        one_has_failed = true;
        throw;
      }
    };
    std::array<std::future<void>, kRanks> runs;
    for (int64_t rank = 0; rank < kRanks; ++rank)
      runs[rank] = std::async(std::launch::async, run, rank);
    runs[0].get();
  }

  // What both tensors count up from.
  int32_t First() const {
    const Checkpoint checkpoint = Checkpoint::Open(out);
    const int32_t first = *static_cast<const int32_t*>(checkpoint.Load("0").data());
    for (const char* name : {"0", "1"}) {
      const Tensor tensor = checkpoint.Load(name);
      EXPECT_EQ(std::memcmp(tensor.data(), &numbers.at(first), tensor.size_bytes()), 0) << name;
    }
    return first;
  }

  std::vector<int32_t> numbers = std::vector<int32_t>((kRows * kColumns) + 1);
  const testing::TempFolder folder;
  const std::filesystem::path out = folder / "out";
};

TEST_F(RankSaves, WhicheverCallFailsTheOutputIsTheOldOrTheNew) {
  for (const Format format : {Format::kDcp, Format::kSafetensors}) {
    std::set<std::string_view> reported;
    for (int n = 0;; ++n) {
      SCOPED_TRACE(n);
      SaveTogether(format, 0);
      EXPECT_THAT(io::ListFolder(folder.path()), ::testing::ElementsAre("out"));
      bool succeeded = true;
      std::string_view call;
      {
        const testing::OneFault fault(n, ENOSPC);
        try {
          SaveTogether(format, 1);
        } catch (const Error&) {
          succeeded = false;
        }
        call = fault.call();
      }
      EXPECT_TRUE(First() == 1 || !succeeded);
      if (!succeeded) reported.insert(call);
      if (call.empty()) break;
    }
    EXPECT_FALSE(reported.empty() || reported.contains(""));
    // The threads decide which call is the nth, so the loop may have passed over any one of them.
    for (const std::string_view failing : {"open", "mkdir", "pwrite", "fsync", "rename"}) {
      const testing::FaultySystem faulty(
          [&](std::string_view call) { return call == failing ? ENOSPC : 0; });
      EXPECT_THROW(SaveTogether(format, 1), Error) << failing;
    }
    SaveTogether(format, 0);
  }
}

TEST_F(RankSaves, NeedNoDirectWrites) {
  const testing::FaultySystem plain(
      [](std::string_view call) { return call == "open direct" ? EINVAL : 0; });
  SaveTogether(Format::kDcp, 1);
  EXPECT_EQ(First(), 1);
}

}  // namespace
}  // namespace tensorhaul::internal
