#include "tensorhaul/checkpoint.h"

#include "common.h"
#include "ranges.h"
#include "tensorhaul/internal/drop_in.h"
#include "tensorhaul/internal/dtensor.h"
#include "tensorhaul/internal/testing.h"

namespace tensorhaul::binding {
namespace {

// A tensor's name, the destination, its dtype, and the selection.
using Request = std::tuple<std::string, Array, std::string, std::optional<Ranges>>;

void Read(const Checkpoint& checkpoint, const std::vector<Request>& requests, bool fresh_memory,
          std::optional<int> threads) {
  std::vector<ReadRequest> reads;
  reads.reserve(requests.size());
  for (const auto& [name, array, dtype, ranges] : requests) {
    reads.push_back({name, ViewOf(array, dtype), ToSelection(ranges), fresh_memory});
  }
  const nb::gil_scoped_release released;
  checkpoint.Read(reads, MakeJob(threads));
}

template <auto kOpen>
Checkpoint Open(const Path& path, const SourceOptions& source, bool dequantize,
                std::optional<int> threads, const std::optional<Path>& merge_lora) {
  return kOpen(path, {source, dequantize, MakeJob(threads), merge_lora.value_or(Path())});
}

// A placement is (dimension, split factor), with None for what it lacks.
using PlacementFields = std::pair<std::optional<int64_t>, std::optional<int64_t>>;

void InitSharding(Sharding* self, Dims mesh, const std::vector<PlacementFields>& fields,
                  int64_t rank) {
  std::vector<Placement> placements;
  for (const auto& [dim, split_factor] : fields) {
    if (!dim) {
      placements.push_back(Placement::Replicate());
    } else {
      placements.push_back(split_factor ? Placement::StridedShard(*dim, *split_factor)
                                        : Placement::Shard(*dim));
    }
  }
  new (self) Sharding(std::move(mesh), std::move(placements), rank);
}

std::vector<std::vector<std::pair<int64_t, int64_t>>> Intervals(const Sharding& sharding,
                                                                const Dims& shape) {
  std::vector<std::vector<std::pair<int64_t, int64_t>>> result;
  for (const auto& intervals : sharding.Intervals(shape)) {
    auto& pairs = result.emplace_back();
    for (const Interval& interval : intervals) pairs.emplace_back(interval.start, interval.stop);
  }
  return result;
}

// The mesh, the placements' fields and the rank of internal::HeldByDTensor.
auto HeldByDTensor(const Sharding& spelled, const Dims& shard_order) {
  const Sharding held = internal::HeldByDTensor(spelled, shard_order);
  std::vector<PlacementFields> fields;
  for (const auto& [kind, dim, split_factor] : held.placements()) {
    auto& field = fields.emplace_back();
    if (kind != Placement::Kind::kReplicate) field.first = dim;
    if (kind == Placement::Kind::kStridedShard) field.second = split_factor;
  }
  return std::tuple(held.mesh(), std::move(fields), held.rank());
}

}  // namespace

void BindCheckpoint(nb::module_& module) {
  module.def("treat_all_jobs_as_large", internal::TreatAllJobsAsLarge, "enabled"_a);

  nb::class_<Sharding>(module, "Sharding")
      .def("__init__", InitSharding, "mesh"_a, "placements"_a, "rank"_a)
      .def("intervals", Intervals, "shape"_a);
  module.def("held_by_dtensor", HeldByDTensor, "spelled"_a, "shard_order"_a);

  nb::class_<SourceOptions>(module, "SourceOptions")
      .def(nb::init<std::string, std::string, std::optional<std::array<int64_t, 2>>, bool>(),
           "weights"_a, "variant"_a, "block_size"_a.none(), "verify"_a);

  nb::class_<TensorInfo>(module, "TensorInfo")
      .def_ro("name", &TensorInfo::name)
      .def_prop_ro("dtype", [](const TensorInfo& info) { return DTypeName(info.dtype); })
      .def_ro("shape", &TensorInfo::shape)
      .def_ro("scheme", &TensorInfo::scheme)
      .def_ro("follows_dtype", &TensorInfo::follows_dtype);

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_static("open", Open<Checkpoint::Open>, "path"_a, "source"_a, "dequantize"_a,
                  "threads"_a = nb::none(), "merge_lora"_a = nb::none(), Released())
      .def_static("open_like_torch_reader", Open<internal::OpenLikeTorchReader>, "path"_a,
                  "source"_a, "dequantize"_a, "threads"_a = nb::none(), "merge_lora"_a = nb::none(),
                  Released())
      .def("as_stored", &Checkpoint::AsStored, Released())
      .def_prop_ro("path", [](const Checkpoint& self) { return AsStr(self.path()); })
      .def_prop_ro("config_path", &internal::ConfigPathOf)
      .def_prop_ro("format", &Checkpoint::format)
      .def_prop_ro("metadata", &Checkpoint::metadata)
      .def_prop_ro("warnings", &Checkpoint::warnings)
      .def("__len__", [](const Checkpoint& self) { return self.tensors().size(); })
      .def("__contains__",
           [](const Checkpoint& self, std::string_view name) { return self.Find(name) != nullptr; })
      .def("names",
           [](const Checkpoint& self) {
             std::vector<std::string_view> names;
             for (const TensorInfo& info : self.tensors()) names.emplace_back(info.name);
             return names;
           })
      .def("tensors", &Checkpoint::tensors, nb::rv_policy::copy)
      .def("info", &Checkpoint::At, "name"_a, nb::rv_policy::copy)
      .def("read", Read, "requests"_a.noconvert(), "fresh_memory"_a, "threads"_a.none());
}

}  // namespace tensorhaul::binding
