#include "tensorhaul/views.h"

#include <algorithm>

#include "common.h"
#include "match.h"
#include "ranges.h"
#include "tensorhaul/internal/broadcast.h"

namespace tensorhaul::binding {
namespace {

using internal::BatchReader;

// A tensor, a dtype, a selection and a receiver.
using RequestFields = std::tuple<View, std::string, std::optional<Ranges>, int64_t>;
// A destination, an origin, a shape and an offset.
using PieceFields = std::tuple<size_t, Dims, Dims, int64_t>;

void InitBatchReader(BatchReader* self, const std::vector<RequestFields>& fields,
                     int64_t batch_bytes, std::optional<int> threads) {
  std::vector<internal::BatchRequest> requests;
  requests.reserve(fields.size());
  for (const auto& [view, dtype, ranges, receiver] : fields) {
    requests.push_back({view, ParseDType(dtype), ToSelection(ranges), receiver});
  }
  const nb::gil_scoped_release released;
  new (self) BatchReader(requests, batch_bytes, MakeJob(threads));
}

// A batch, its size, the parent, the children and the pieces.
using StepFields =
    std::tuple<size_t, int64_t, std::optional<int64_t>, Dims, std::vector<PieceFields>>;

StepFields FieldsOf(const internal::BroadcastStep& step) {
  std::vector<PieceFields> pieces;
  pieces.reserve(step.pieces.size());
  for (const auto& [destination, origin, shape, offset] : step.pieces) {
    pieces.emplace_back(destination, origin, shape, offset);
  }
  return {step.batch, step.bytes, step.parent, step.children, std::move(pieces)};
}

std::map<int64_t, std::vector<std::vector<StepFields>>> Schedule(
    const BatchReader& batches, const std::vector<std::pair<int64_t, size_t>>& owner_fields,
    const Dims& ranks, int64_t round_bytes) {
  std::vector<internal::Owner> owners;
  owners.reserve(owner_fields.size());
  for (const auto& [rank, destination] : owner_fields) owners.push_back({rank, destination});
  std::map<int64_t, std::vector<std::vector<StepFields>>> schedule;
  for (const auto& [rank, rounds] : ScheduleBroadcast(batches, owners, ranks, round_bytes)) {
    for (const auto& steps : rounds) {
      std::ranges::transform(steps, std::back_inserter(schedule[rank].emplace_back()), FieldsOf);
    }
  }
  return schedule;
}

void BindBatchReader(nb::module_& module) {
  using Bytes = nb::ndarray<uint8_t, nb::device::cpu, nb::c_contig>;
  nb::class_<BatchReader>(module, "BatchReader")
      .def("__init__", InitBatchReader, "requests"_a, "batch_bytes"_a, "threads"_a.none())
      .def("schedule", Schedule, "owners"_a, "ranks"_a, "round_bytes"_a, Released())
      .def(
          "read",
          [](BatchReader& self, size_t batch, const Bytes& buffer, std::optional<int> threads) {
            const nb::gil_scoped_release released;
            self.Read(batch, std::as_writable_bytes(std::span(buffer.data(), buffer.size())),
                      MakeJob(threads));
          },
          "batch"_a, "buffer"_a.noconvert(), "threads"_a.none())
      .def(
          "finish",
          [](BatchReader& self, std::optional<int> threads) { self.Finish(MakeJob(threads)); },
          "threads"_a.none(), Released());
}

}  // namespace

void BindViews(nb::module_& module) {
  using Views = std::vector<View>;
  nb::class_<View>(module, "View")
      .def(nb::init<const Checkpoint&, std::string_view>(), "checkpoint"_a, "name"_a)
      .def_static("stack", [](const Views& views, int64_t dim) { return View::Stack(views, dim); })
      .def_static("concatenate",
                  [](const Views& views, int64_t dim) { return View::Concatenate(views, dim); })
      .def("split", &View::Split, "sizes"_a, "dim"_a)
      .def("unstack", &View::Unstack, "dim"_a)
      .def("transpose", &View::Transpose, "a"_a, "b"_a)
      .def("reshape", &View::Reshape, "shape"_a)
      .def("info", &View::info);
  module.def("compose",
             [](const std::vector<std::pair<std::string, View>>& views) { return Compose(views); });
  BindMatch(module);
  BindBatchReader(module);
}

}  // namespace tensorhaul::binding
