#include <atomic>
#include <numeric>

#include "io/memory_store.h"
#include "support/checkpoints.h"
#include "support/helpers.h"
#include "tensorhaul/convert.h"

namespace tensorhaul::exec {
namespace {

// What a store has been asked for. A batch's requests are in flight together, as one round trip.
struct Traffic {
  std::atomic<int64_t> round_trips = 0;
  std::atomic<int64_t> requests = 0;
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> longest = 0;
  std::atomic<bool> is_down = false;

  void Reset() { round_trips = requests = bytes = longest = 0; }
};

constexpr int64_t kFarGap = int64_t{64} << 10;

class FarSource final : public io::Source {
 public:
  FarSource(io::SourcePtr near, Traffic& traffic) : near_(std::move(near)), traffic_(traffic) {}

  const std::string& name() const override { return near_->name(); }
  int64_t size() const override { return near_->size(); }
  io::ReadCosts costs() const override { return {.gap_bytes = kFarGap, .has_latency = true}; }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    const Request request{offset, out};
    ReadBatch({&request, 1});
  }
  void ReadBatch(std::span<const Request> requests) const override {
    if (traffic_.is_down) throw Error(ErrorKind::kIo, name(), "the server is down");
    ++traffic_.round_trips;
    for (const auto& [offset, out, other] : requests) {
      ++traffic_.requests;
      traffic_.bytes += std::ssize(out);
      for (int64_t most = traffic_.longest;
           std::ssize(out) > most &&
           !traffic_.longest.compare_exchange_weak(most, std::ssize(out));) {
      }
      near_->ReadAt(offset, out);
    }
  }

 private:
  io::SourcePtr near_;
  Traffic& traffic_;
};

// A store in memory whose files say that each request has to wait.
class FarStore final : public io::Store {
 public:
  explicit FarStore(Traffic& traffic) : traffic_(traffic) {}

  io::EntryKind Examine(const std::string& key) const override { return near_->Examine(key); }
  std::vector<std::string> List(const std::string& key) const override { return near_->List(key); }
  io::SourcePtr Open(const std::string& key) const override {
    return std::make_shared<FarSource>(near_->Open(key), traffic_);
  }
  void ReadOneVersion(const std::string& /*folder*/,
                      const std::function<void(const Store&)>& read) const override {
    read(*this);
  }
  std::unique_ptr<io::Output> Begin(const std::string& key, io::Output::Kind kind) const override {
    return near_->Begin(key, kind);
  }
  std::unique_ptr<io::Output> Join(const std::string& key, io::Output::Kind kind,
                                   const std::string& token) const override {
    return near_->Join(key, kind, token);
  }

 private:
  std::shared_ptr<const Store> near_ = io::MakeMemoryStore();
  Traffic& traffic_;
};

class StoreWithLatency : public ::testing::Test {
 protected:
  StoreWithLatency() { std::iota(numbers.begin(), numbers.end(), 0); }

  // The headers' requests are not counted.
  Checkpoint Stored(const std::vector<NamedTensor>& tensors, const std::string& path,
                    std::optional<Format> format = {}) {
    Save(tensors, path, {.format = format});
    Checkpoint checkpoint = Checkpoint::Open(path);
    traffic.Reset();
    return checkpoint;
  }

  Checkpoint Matrix(int64_t rows, int64_t columns) {
    return Stored({{"w", {numbers.data(), DType::kI32, {rows, columns}}}}, "far/a.safetensors");
  }

  // Saves a thousand tensors of seven numbers, and reads them in one call.
  void ReadSmallTensors(const std::string& path, std::optional<Format> format = {}) {
    std::vector<int32_t> read(7000);
    std::vector<NamedTensor> tensors;
    std::vector<ReadRequest> requests;
    for (int i = 0; i < 7000; i += 7) {
      tensors.push_back({std::to_string(i), {&numbers[i], DType::kI32, {7}}});
      requests.push_back({tensors.back().name, {&read[i], DType::kI32, {7}}});
    }
    Stored(tensors, path, format).Read(requests, kOneThread);
    EXPECT_TRUE(std::equal(read.begin(), read.end(), numbers.begin()));
  }

  void ExpectColumns(const Tensor& part, int64_t first, int64_t stored_columns) const {
    const auto* row = static_cast<const int32_t*>(part.data());
    for (int64_t r = 0; r < part.shape()[0]; ++r, row += part.shape()[1]) {
      ASSERT_TRUE(std::equal(row, row + part.shape()[1], &numbers[(r * stored_columns) + first]));
    }
  }

  const JobOptions kOneThread{.threads = 1};
  std::vector<int32_t> numbers = std::vector<int32_t>(int64_t{5} << 20);
  Traffic traffic;
  const io::ScopedMount mount{"far/", std::make_shared<FarStore>(traffic)};
};

TEST_F(StoreWithLatency, SmallTensorsShareOneRequest) {
  ReadSmallTensors("far/a.safetensors");
  EXPECT_EQ(traffic.requests, 1);
  EXPECT_EQ(traffic.bytes, 28'000);
}

TEST_F(StoreWithLatency, TheHeadersOfChunksComeInBatches) {
  ReadSmallTensors("far/dcp", Format::kDcp);
  EXPECT_LE(traffic.requests, 20);
}

TEST_F(StoreWithLatency, ALargeTensorComesInFewRequestsAndOnlyOnce) {
  ExpectColumns(Matrix(5001, 1003).Load("w", {}, {}, kOneThread), 0, 1003);
  EXPECT_LE(traffic.requests, 5);
  EXPECT_EQ(traffic.bytes, 5001 * 1003 * 4);
}

TEST_F(StoreWithLatency, ShortGapsBetweenRowsAreReadThrough) {
  const Selection columns = {{{0, 301}}, {{1000, 1500}}};
  ExpectColumns(Matrix(301, 4001).Load("w", {}, columns, kOneThread), 1000, 4001);
  EXPECT_EQ(traffic.requests, 1);
}

TEST_F(StoreWithLatency, RowsThatLieFarApartAreRequestedTogether) {
  const Selection columns = {{{0, 31}}, {{1000, 1500}}};
  ExpectColumns(Matrix(31, kFarGap).Load("w", {}, columns, kOneThread), 1000, kFarGap);
  EXPECT_EQ(traffic.round_trips, 1);
  EXPECT_EQ(traffic.bytes, 31 * 500 * 4);
}

TEST_F(StoreWithLatency, ScalesComeWithTheirCodes) {
  constexpr uint8_t kOne = 0x38;
  const std::vector<uint8_t> codes(1000 * 700, kOne);
  std::vector<float> scales(8 * 6);
  std::iota(scales.begin(), scales.end(), 1);
  const Tensor values =
      Stored({{"weight", {codes.data(), DType::kF8E4M3, {1000, 700}}},
              {"weight_scale_inv", {scales.data(), DType::kF32, {8, 6}}}},
             "far/a.safetensors")
          .Load("weight", DType::kF32, Selection{{{256, 768}}, {{0, 700}}}, kOneThread);
  EXPECT_EQ(traffic.round_trips, 1);
  EXPECT_EQ(traffic.bytes, (512 * 700) + (4 * 6 * 4));
  for (int i = 0; i < 512 * 700; ++i) {
    ASSERT_EQ(static_cast<const float*>(values.data())[i],
              scales[((2 + (i / 700 / 128)) * 6) + (i % 700 / 128)]);
  }
}

TEST_F(StoreWithLatency, NoRequestIsLargerThanTheBudgetAllows) {
  const JobOptions tight{.threads = 1, .max_memory = 4'000'000};
  ExpectColumns(Matrix(5001, 1003).Load("w", {}, {}, tight), 0, 1003);
  EXPECT_LE(traffic.longest, 2'000'000);
  EXPECT_LE(traffic.requests, 40);
}

TEST_F(StoreWithLatency, AConversionFetchesInBatchesToo) {
  Matrix(5001, 1003);
  Convert("far/a.safetensors", "far/b.pt", {.job = kOneThread});
  EXPECT_LE(traffic.requests, 20);
  ExpectColumns(Checkpoint::Open("far/b.pt").Load("w"), 0, 1003);
}

TEST_F(StoreWithLatency, AFailedRequestNamesTheTensor) {
  const Checkpoint checkpoint = Matrix(3, 5);
  traffic.is_down = true;
  EXPECT_THAT([&] { checkpoint.Load("w"); },
              testing::FailsWith(ErrorKind::kIo, "the server is down (reading tensor 'w')"));
}

}  // namespace
}  // namespace tensorhaul::exec
