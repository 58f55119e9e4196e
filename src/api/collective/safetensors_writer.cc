#include <algorithm>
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
};

class SafetensorsRankWriter final : public RankWriter {
 public:
  SafetensorsRankWriter(const Holdings& holdings, int64_t rank, SlabOrder order)
      : holdings_(holdings), rank_(rank), order_(std::move(order)), files_(order_.files.size()) {
    for (const Route& route : order_.routes) {
      if (route.round == Route::kLocal) continue;
      Round& round = rounds_[route.round];
      round.routes.push_back(&route);
      for (const plan::Fragment& fragment : route.fragments) {
        const auto [parcels, peer] = ParcelsFor(round, route, fragment);
        parcels->Add(peer, fragment.box, route.dtype);
      }
    }
    int64_t most = 0;
    for (const auto& [number, round] : rounds_) {
      most = std::max(most, round.sent.bytes() + round.received.bytes() + round.kept.bytes());
    }
    // Later, a rank that had no memory would leave the others waiting.
    memory_ = scratch_.Get(most);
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
    Attempt([&] { OpenFiles(output); });
    for (auto& [number, round] : rounds_) RunRound(round, exchange, job);
    if (failure_) std::rethrow_exception(failure_);
    std::vector<const Route*> routes;
    exec::Producers slabs;
    for (const Route& route : order_.routes) {
      if (route.round != Route::kLocal) continue;
      routes.push_back(&route);
      slabs.push_back(exec::ProduceTensor(ValuesOf(route.fragments[0]), route.dtype));
    }
    WriteSlabs(routes, slabs, job);
    for (const auto& file : files_) {
      if (file != nullptr) file->Finish();
    }
    return {};
  }

 private:
  template <typename Step>
  void Attempt(const Step& step) {
    try {
      if (!failure_) step();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  std::pair<Parcels*, int64_t> ParcelsFor(Round& round, const Route& route,
                                          const plan::Fragment& fragment) const {
    if (route.writer != rank_) return {&round.sent, route.writer};
    return {fragment.from.rank == rank_ ? &round.kept : &round.received, fragment.from.rank};
  }

  views::LogicalTensor ValuesOf(const plan::Fragment& own) const {
    return views::Cropped(holdings_.piece(own.from.number).tensor->tensor, own.box);
  }

  void OpenFiles(io::Output& output) {
    const auto open = [&](size_t f) -> io::OutputFile& {
      const std::string& name = order_.files[f].name;
      if (files_[f] == nullptr)
        files_[f] = order_.shares_files ? output.Share(name) : output.Create(name);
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

  void RunRound(Round& round, const internal::Exchange& exchange, const JobOptions& job) {
    const std::vector<Parcel> sent = round.sent.Place(memory_);
    const std::vector<Parcel> received = round.received.Place(memory_ + round.sent.bytes());
    round.kept.Place(memory_ + round.sent.bytes() + round.received.bytes());
    std::vector<const Route*> routes;
    exec::Producers slabs;
    Attempt([&] { Pack(round, routes, slabs, job); });
    try {
      exchange(sent, received);
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
    }
    Attempt([&] { WriteSlabs(routes, slabs, job); });
  }

  // Copies this rank's fragments into their parcels, and describes the slabs that it will write.
  void Pack(Round& round, std::vector<const Route*>& routes, exec::Producers& slabs,
            const JobOptions& job) {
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
      routes.push_back(route);
      slabs.push_back(exec::ProduceTensor(
          views::LogicalTensor::Of(std::make_shared<const StoredTensor>(std::move(slab))),
          route->dtype));
    }
    exec::RunPlan(std::move(packing), {.check_records = holdings_.verifies(), .checks_begun = true},
                  job);
  }

  void WriteSlabs(std::span<const Route* const> routes, const exec::Producers& slabs,
                  const JobOptions& options) {
    exec::IntegrityCheck integrity(holdings_.verifies(), /*checks_begun=*/true);
    exec::Scatter scatter(slabs, integrity);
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
  std::map<int64_t, Round> rounds_;
  Scratch scratch_;
  std::byte* memory_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<RankWriter> MakeSafetensorsRankWriter(const Holdings& holdings,
                                                      const internal::RankSave::Input& input,
                                                      MessageReader& order) {
  return std::make_unique<SafetensorsRankWriter>(holdings, input.rank, SlabOrder::Read(order));
}

}  // namespace tensorhaul::api
