#include <algorithm>

#include "api/collective/roles.h"
#include "formats/dcp/writer.h"
#include "views/held_boxes.h"

namespace tensorhaul::api {
namespace {

using formats::dcp::Place;
using internal::RankSave;

class DcpCoordinator final : public Coordinator {
 public:
  DcpCoordinator(const Roster& roster, const RankSave::Input& input, const Destination& target)
      : roster_(roster),
        input_(input),
        first_file_(formats::dcp::FirstFileNumber(target.path())),
        numbers_(input.ranks) {
    std::vector<std::map<int64_t, int64_t>> bytes(input.ranks);
    for (const Roster::Entry& entry : roster.entries()) {
      if (entry.kind == EntryKind::kTensor) ++planned_.tensors;
      for (const plan::Piece& piece : entry.pieces)
        bytes[piece.writer.rank][piece.writer.number] = piece.bytes;
    }
    for (int64_t rank = 0; rank < input.ranks; ++rank) {
      for (const auto& [number, size] : bytes[rank]) {
        numbers_[rank].push_back(number);
        planned_.bytes += size;
      }
    }
  }

  WriteResult planned() const override { return planned_; }

  void Assign(std::span<MessageWriter> orders) override {
    for (size_t rank = 0; rank < orders.size(); ++rank)
      orders[rank].Int(first_file_).Ints(numbers_[rank]);
  }

  void Complete(std::span<const std::string> receipts, io::Output& output,
                const JobOptions& job) override {
    std::vector<std::vector<Place>> places(receipts.size());
    for (int64_t rank = 0; rank < std::ssize(receipts); ++rank) {
      MessageReader receipt(receipts[rank]);
      while (!receipt.at_end())
        places[rank].push_back({rank, receipt.Int(), receipt.Int(), receipt.Int()});
    }
    std::vector<formats::dcp::Listed> listed;
    for (const Roster::Entry& entry : roster_.entries()) {
      const auto dtype =
          entry.kind == EntryKind::kTensor ? std::optional(entry.dtype) : std::nullopt;
      listed.push_back({entry.name, entry.path, dtype, entry.shape});
      for (const plan::Piece& piece : entry.pieces) {
        const Dims& own = numbers_[piece.writer.rank];
        const auto position = std::ranges::lower_bound(own, piece.writer.number) - own.begin();
        listed.back().chunks.emplace_back(piece.box, places[piece.writer.rank].at(position));
      }
    }
    Layout layout;
    layout.push_back(FileLayout::OfText(
        ".metadata",
        formats::dcp::WriteMetadata(listed, input_.options.metadata, roster_.lost_types())));
    exec::WriteLayout(std::move(layout), {}, output, false, job);
  }

 private:
  const Roster& roster_;
  const RankSave::Input& input_;
  int64_t first_file_;
  std::vector<Dims> numbers_;  // Of the pieces that each rank writes, ascending.
  WriteResult planned_;
};

class DcpRankWriter final : public RankWriter {
 public:
  DcpRankWriter(const Holdings& holdings, const RankSave::Input& input, MessageReader& order)
      : holdings_(holdings), input_(input), first_file_(order.Int()), numbers_(order.Ints()) {}

  Dims pieces() const override { return numbers_; }

  std::string Write(io::Output& output, const internal::Exchange& /*exchange*/,
                    const JobOptions& job) override {
    if (numbers_.empty()) return {};
    exec::Producers producers;
    formats::torch::SpecIndex index;
    std::vector<Value> items;
    for (const int64_t number : numbers_) {
      const Holdings::Piece& piece = holdings_.piece(number);
      for (const GivenTensors::Placed* placed : piece.inside) {
        index[placed->tensor.name] = producers.size();
        producers.push_back(exec::ProduceTensor(placed->tensor, placed->dtype));
      }
      if (piece.value != nullptr) {
        items.push_back(*piece.value);
        continue;
      }
      // The name only has to differ from those of the tensors within values.
      items.push_back(Value::TensorNamed('\0' + std::to_string(number)));
      index[items.back().text] = producers.size();
      producers.push_back(exec::ProduceTensor(views::Cropped(piece.tensor->tensor, piece.box),
                                              piece.tensor->dtype));
    }
    const std::vector<TensorSpec> specs = exec::SpecsOf(producers);
    formats::dcp::DataFiles files(input_.rank, first_file_, input_.options.max_shard_size, specs,
                                  index);
    MessageWriter receipt;
    for (const Value& item : items) {
      const Place place = files.Add(item);
      receipt.Int(place.file).Int(place.offset).Int(place.length);
    }
    exec::WriteLayout(files.Finish(/*is_of_a_run=*/true), producers, output, holdings_.verifies(),
                      job);
    return receipt.Finish();
  }

 private:
  const Holdings& holdings_;
  const RankSave::Input& input_;
  int64_t first_file_;
  Dims numbers_;
};

}  // namespace

std::unique_ptr<Coordinator> MakeDcpCoordinator(const Roster& roster, const RankSave::Input& input,
                                                const Destination& target) {
  return std::make_unique<DcpCoordinator>(roster, input, target);
}

std::unique_ptr<RankWriter> MakeDcpRankWriter(const Holdings& holdings,
                                              const RankSave::Input& input, MessageReader& order) {
  return std::make_unique<DcpRankWriter>(holdings, input, order);
}

}  // namespace tensorhaul::api
