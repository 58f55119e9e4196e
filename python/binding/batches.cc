#include <algorithm>

#include "common.h"
#include "ranges.h"
#include "tensorhaul/internal/broadcast.h"

namespace tensorhaul::binding {
namespace {

using internal::BatchReader;

// As a BatchRequest.
using RequestFields =
    std::tuple<View, std::string, std::optional<Ranges>, int64_t, bool, std::optional<Dims>>;
// As a BatchReader::Encoded.
using EncodedFields =
    std::tuple<Dims, Dims, std::string_view, std::vector<float>, std::string_view, int64_t>;
// A destination, an origin with a shape unless it is whole, an offset and an encoding.
using PieceFields =
    std::tuple<size_t, std::optional<std::pair<Dims, Dims>>, int64_t, std::optional<EncodedFields>>;
// A batch, its size, the parent, the children and the pieces.
using StepFields =
    std::tuple<size_t, int64_t, std::optional<int64_t>, Dims, std::vector<PieceFields>>;
using BatchMemory = nb::ndarray<uint8_t, nb::device::cpu, nb::c_contig>;

// Keeps the buffers alive for as long as threads may write to them.
struct BoundBatchReader {
  std::vector<std::pair<size_t, BatchMemory>> buffers;
  BatchReader reader;
};

void InitBatchReader(BoundBatchReader* self, const std::vector<RequestFields>& fields,
                     int64_t batch_bytes, int64_t small_bytes, std::optional<int> threads) {
  std::vector<internal::BatchRequest> requests;
  requests.reserve(fields.size());
  for (const auto& [view, dtype, ranges, receiver, may_stay_encoded, shape] : fields) {
    requests.push_back(
        {view, ParseDType(dtype), ToSelection(ranges), receiver, may_stay_encoded, shape});
  }
  const nb::gil_scoped_release released;
  BatchReader reader(requests, {batch_bytes, small_bytes}, MakeJob(threads));
  new (self) BoundBatchReader{{}, std::move(reader)};
}

std::optional<EncodedFields> FieldsOfEncoded(const std::optional<BatchReader::Encoded>& encoded) {
  if (!encoded) return std::nullopt;
  const auto& [order, block, codes_dtype, nibble_values, scales_dtype, scales_offset] = *encoded;
  return EncodedFields(order, block, DTypeName(codes_dtype), nibble_values, DTypeName(scales_dtype),
                       scales_offset);
}

StepFields FieldsOf(const internal::BroadcastStep& step) {
  std::vector<PieceFields> pieces;
  pieces.reserve(step.pieces.size());
  for (const auto& [destination, origin, shape, offset, encoded] : step.pieces) {
    auto box = shape.empty() ? std::nullopt : std::optional(std::pair(origin, shape));
    pieces.emplace_back(destination, std::move(box), offset, FieldsOfEncoded(encoded));
  }
  return {step.batch, step.bytes, step.parent, step.children, std::move(pieces)};
}

std::map<int64_t, std::vector<std::vector<StepFields>>> Schedule(
    const BoundBatchReader& self, const std::vector<std::pair<int64_t, size_t>>& owner_fields,
    const Dims& ranks, int64_t round_bytes) {
  std::vector<internal::Owner> owners;
  owners.reserve(owner_fields.size());
  for (const auto& [rank, destination] : owner_fields) owners.push_back({rank, destination});
  std::map<int64_t, std::vector<std::vector<StepFields>>> schedule;
  for (const auto& [rank, rounds] : ScheduleBroadcast(self.reader, owners, ranks, round_bytes)) {
    for (const auto& steps : rounds) {
      std::ranges::transform(steps, std::back_inserter(schedule[rank].emplace_back()), FieldsOf);
    }
  }
  return schedule;
}

void StartReading(BoundBatchReader& self, std::vector<std::pair<size_t, BatchMemory>> memories,
                  size_t lead, std::optional<int> threads) {
  std::vector<BatchReader::Buffer> buffers;
  buffers.reserve(memories.size());
  for (const auto& [batch, memory] : memories) {
    buffers.push_back({batch, std::as_writable_bytes(std::span(memory.data(), memory.size()))});
  }
  const nb::gil_scoped_release released;
  self.reader.Start(buffers, lead, MakeJob(threads));
  self.buffers.swap(memories);
}

void StopReading(BoundBatchReader& self) {
  {
    const nb::gil_scoped_release released;
    self.reader.Stop();
  }
  self.buffers.clear();
}

}  // namespace

void BindBatches(nb::module_& module) {
  nb::class_<BoundBatchReader>(module, "BatchReader")
      .def("__init__", InitBatchReader, "requests"_a, "batch_bytes"_a, "small_bytes"_a,
           "threads"_a.none())
      .def("schedule", Schedule, "owners"_a, "ranks"_a, "round_bytes"_a, Released())
      .def("start", StartReading, "buffers"_a.noconvert(), "lead"_a, "threads"_a.none())
      .def(
          "next", [](BoundBatchReader& self) { self.reader.Next(); }, Released())
      .def("stop", StopReading)
      .def(
          "finish",
          [](BoundBatchReader& self, std::optional<int> threads) {
            self.reader.Finish(MakeJob(threads));
          },
          "threads"_a.none(), Released());
}

}  // namespace tensorhaul::binding
