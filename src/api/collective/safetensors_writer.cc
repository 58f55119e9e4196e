#include <algorithm>
#include <array>
#include <future>
#include <map>

#include "api/collective/roles.h"
#include "api/collective/route_messages.h"
#include "exec/reader.h"
#include "exec/scatter.h"
#include "views/held_boxes.h"

namespace tensorhaul::api {
namespace {

using internal::Parcel;
using plan::Route;

// The fragments that go to one rank in a round, or come from it, lie one after another.
class Parcels {
 public:
  void Add(int64_t rank, const Box& box, DType dtype) { sizes_[rank] += RoomFor(box, dtype); }

  int64_t bytes() const {
    int64_t sum = 0;
    for (const auto& [rank, size] : sizes_) sum += size;
    return sum;
  }

  // Gives them their memory. Next then finds the fragments, in the order in which they were added.
  std::vector<Parcel> Place(std::byte* memory) {
    std::vector<Parcel> parcels;
    for (const auto& [rank, size] : sizes_) {
      next_[rank] = memory;
      parcels.push_back({rank, {memory, static_cast<size_t>(size)}});
      memory += size;
    }
    return parcels;
  }

  std::byte* Next(int64_t rank, const Box& box, DType dtype) {
    std::byte*& next = next_.at(rank);
    return std::exchange(next, next + RoomFor(box, dtype));
  }

 private:
  static int64_t RoomFor(const Box& box, DType dtype) {
    constexpr int64_t kAlignment = 16;
    return CeilDiv(ElementCount(box.shape) * ElementSize(dtype), kAlignment) * kAlignment;
  }

  std::map<int64_t, int64_t> sizes_;
  std::map<int64_t, std::byte*> next_;
};

struct Round {
  std::vector<const Route*> routes{};
  Parcels sent{};
  Parcels received{};
  Parcels kept{};  // The rank's own fragments of the slabs that it writes.
  // How many of the slabs that need no exchange lie before the last that the rank gets now.
  size_t local_end = 0;

  int64_t bytes() const { return sent.bytes() + received.bytes() + kept.bytes(); }
};

// Slabs that a rank can write, each with its route.
struct ReadySlabs {
  std::vector<const Route*> routes{};
  exec::Producers producers{};

  void Add(const Route& route, views::LogicalTensor values) {
    routes.push_back(&route);
    producers.push_back(exec::ProduceTensor(std::move(values), route.dtype));
  }
};

// Keeps the first failure, and skips the steps after it.
struct FirstFailure {
  std::exception_ptr error{};

  template <typename Step>
  void Attempt(const Step& step) {
    try {
      if (!error) step();
    } catch (...) {
      error = std::current_exception();
    }
  }
};

class SafetensorsRankWriter final : public RankWriter {
 public:
  SafetensorsRankWriter(const Holdings& holdings, int64_t rank, SlabOrder order)
      : holdings_(holdings), rank_(rank), order_(std::move(order)), files_(order_.files.size()) {
    for (const Route& route : order_.routes) {
      if (route.round == Route::kLocal) {
        local_.push_back(&route);
        continue;
      }
      Round& round = rounds_[route.round];
      if (route.writer == rank_) round.local_end = local_.size();
      round.routes.push_back(&route);
      for (const plan::Fragment& fragment : route.fragments) {
        const auto [parcels, peer] = ParcelsFor(round, route, fragment);
        parcels->Add(peer, fragment.box, route.dtype);
      }
    }
    int64_t most = 0;
    for (const auto& [number, round] : rounds_) most = std::max(most, round.bytes());
    // Later, a rank that had no memory would leave the others waiting.
    std::byte* const memory = scratch_.Get(2 * most);
    memory_ = {memory, memory + most};
  }

  Dims pieces() const override {
    Dims numbers;
    for (const Route& route : order_.routes) {
      for (const auto& [from, box] : route.fragments) {
        if (from.rank == rank_) numbers.push_back(from.number);
      }
    }
    return numbers;
  }

  std::string Write(io::Output& output, const internal::Exchange& exchange,
                    const JobOptions& job) override {
    FirstFailure failure;
    failure.Attempt([&] { OpenFiles(output); });
    ReadySlabs ready;
    size_t turn = 0;
    size_t local = 0;
    // While one round is packed and exchanged, the last one's slabs are written, and those near
    // them that need no exchange, so that each file fills from its start to its end.
    for (auto& [number, round] : rounds_) {
      ReadySlabs coming;
      auto exchanged = std::async(&SafetensorsRankWriter::RunRound, this, std::ref(round),
                                  memory_.at(turn++ % 2), std::cref(exchange), std::cref(job),
                                  failure, std::ref(coming));
      failure.Attempt([&] {
        for (; local < round.local_end; ++local) AddLocal(local, ready);
        WriteSlabs(ready, job);
      });
      const FirstFailure of_round = exchanged.get();
      if (!failure.error) failure = of_round;
      ready = std::move(coming);
    }
    if (failure.error) std::rethrow_exception(failure.error);
    for (; local < local_.size(); ++local) AddLocal(local, ready);
    WriteSlabs(ready, job);
    for (const auto& file : files_) {
      if (file != nullptr) file->Finish();
    }
    return {};
  }

 private:
  std::pair<Parcels*, int64_t> ParcelsFor(Round& round, const Route& route,
                                          const plan::Fragment& fragment) const {
    if (route.writer != rank_) return {&round.sent, route.writer};
    return {fragment.from.rank == rank_ ? &round.kept : &round.received, fragment.from.rank};
  }

  void AddLocal(size_t index, ReadySlabs& slabs) const {
    const plan::Fragment& own = local_[index]->fragments[0];
    slabs.Add(*local_[index],
              views::Cropped(holdings_.piece(own.from.number).tensor->tensor, own.box));
  }

  void OpenFiles(io::Output& output) {
    const auto open = [&](size_t f) -> io::OutputFile& {
      const std::string& name = order_.files[f].name;
      if (files_[f] != nullptr) return *files_[f];
      files_[f] = order_.shares_files ? output.Share(name) : output.Create(name);
      // The exchange needs the CPU time that new pages of the cache would take.
      if (!order_.shares_files && !rounds_.empty()) files_[f]->BypassCache();
      return *files_[f];
    };
    for (size_t f = 0; f < files_.size(); ++f) {
      const WeightFile& file = order_.files[f];
      if (!file.framing.empty()) open(f).Reserve(file.size);
      for (const auto& [offset, bytes] : file.framing) open(f).WriteAt(offset, io::AsBytes(bytes));
    }
    for (const Route& route : order_.routes) {
      if (route.writer == rank_) open(route.file);
    }
  }

  // A rank that has failed still takes part in each exchange, so that no other waits.
  FirstFailure RunRound(Round& round, std::byte* memory, const internal::Exchange& exchange,
                        const JobOptions& job, FirstFailure failure, ReadySlabs& slabs) const {
    const std::vector<Parcel> sent = round.sent.Place(memory);
    const std::vector<Parcel> received = round.received.Place(memory + round.sent.bytes());
    round.kept.Place(memory + round.sent.bytes() + round.received.bytes());
    failure.Attempt([&] { Pack(round, slabs, job); });
    FirstFailure exchanging;
    exchanging.Attempt([&] { exchange(sent, received); });
    return failure.error ? failure : exchanging;
  }

  // Copies this rank's fragments into their parcels, and describes the slabs that it will write.
  void Pack(Round& round, ReadySlabs& slabs, const JobOptions& job) const {
    exec::Job(job, 0).Report();
    plan::Plan packing;
    for (const Route* route : round.routes) {
      StoredTensor slab{.dtype = route->dtype, .shape = route->slab.shape};
      for (const plan::Fragment& fragment : route->fragments) {
        const Box& box = fragment.box;
        const auto [parcels, peer] = ParcelsFor(round, *route, fragment);
        std::byte* const place = parcels->Next(peer, box, route->dtype);
        if (fragment.from.rank == rank_) {
          plan::AddRead(packing, holdings_.piece(fragment.from.number).tensor->tensor,
                        views::SelectionOf(box), {place, route->dtype, box.shape});
        }
        Chunk& chunk = slab.chunks.emplace_back(
            StoredTensor::InMemory("", {place, route->dtype, box.shape}).chunks[0]);
        std::ranges::transform(box.origin, route->slab.origin, chunk.box.origin.begin(),
                               std::minus());
      }
      if (route->writer != rank_) continue;
      slabs.Add(*route,
                views::LogicalTensor::Of(std::make_shared<const StoredTensor>(std::move(slab))));
    }
    exec::RunPlan(std::move(packing), {.check_records = holdings_.verifies(), .checks_begun = true},
                  job);
  }

  void WriteSlabs(const ReadySlabs& slabs, const JobOptions& options) {
    const std::vector<const Route*>& routes = slabs.routes;
    exec::IntegrityCheck integrity(holdings_.verifies(), /*checks_begun=*/true);
    exec::Scatter scatter(slabs.producers, integrity);
    int64_t bytes = 0;
    for (size_t i = 0; i < routes.size(); ++i) {
      bytes += scatter.Add(i, {}, {files_[routes[i]->file].get(), routes[i]->offset});
    }
    exec::Job job(options, bytes);
    scatter.Run(job);
    integrity.Finish(job);
  }

  const Holdings& holdings_;
  int64_t rank_;
  SlabOrder order_;
  std::vector<std::unique_ptr<io::OutputFile>> files_;  // Null for those that it does not write.
  std::vector<const Route*> local_;
  std::map<int64_t, Round> rounds_;
  Scratch scratch_;
  std::array<std::byte*, 2> memory_{};  // The rounds take turns.
};

}  // namespace

std::unique_ptr<RankWriter> MakeSafetensorsRankWriter(const Holdings& holdings,
                                                      const internal::RankSave::Input& input,
                                                      MessageReader& order) {
  return std::make_unique<SafetensorsRankWriter>(holdings, input.rank, SlabOrder::Read(order));
}

}  // namespace tensorhaul::api
