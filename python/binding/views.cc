#include "tensorhaul/views.h"

#include "common.h"
#include "match.h"
#include "ranges.h"
#include "tensorhaul/internal/batch_reader.h"

namespace tensorhaul::binding {
namespace {

using internal::BatchReader;

// A tensor, a dtype, a selection and a receiver.
using RequestFields = std::tuple<View, std::string, std::optional<Ranges>, int64_t>;
// A request, an origin, a shape and an offset.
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

// For each batch: its receivers, pieces and size.
std::vector<std::tuple<Dims, std::vector<PieceFields>, int64_t>> Batches(
    const BatchReader& stream) {
  std::vector<std::tuple<Dims, std::vector<PieceFields>, int64_t>> batches;
  for (const BatchReader::Batch& batch : stream.batches()) {
    std::vector<PieceFields> pieces;
    pieces.reserve(batch.pieces.size());
    for (const auto& [request, origin, shape, offset] : batch.pieces) {
      pieces.emplace_back(request, origin, shape, offset);
    }
    batches.emplace_back(batch.receivers, std::move(pieces), batch.bytes);
  }
  return batches;
}

void BindBatchReader(nb::module_& module) {
  using Bytes = nb::ndarray<uint8_t, nb::device::cpu, nb::c_contig>;
  nb::class_<BatchReader>(module, "BatchReader")
      .def("__init__", InitBatchReader, "requests"_a, "batch_bytes"_a, "threads"_a.none())
      .def("batches", Batches)
      .def("first_equal", &BatchReader::first_equal)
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
