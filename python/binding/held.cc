#include "held.h"

#include "ranges.h"

namespace tensorhaul::binding {
namespace {

void Init(Held* self, std::string name, std::string_view dtype, Dims shape,
          const std::optional<Ranges>& ranges, int64_t replica_set, bool is_buffer) {
  new (self) Held{{std::move(name),
                   ParseDType(dtype),
                   std::move(shape),
                   ToSelection(ranges),
                   {replica_set, is_buffer}}};
}

void BindMemory(Held& self, const ConstArray& memory, std::string_view dtype) {
  self.tensor.Bind(ViewOf(memory, dtype));
  self.memory = memory;
  self.fetch = {};
}

void BindFetch(Held& self, const Dims& strides, nb::object fetch) {
  self.tensor.Bind(strides, [call = nb::handle(fetch)](int64_t offset, std::span<std::byte> out) {
    const nb::gil_scoped_acquire gil;
    call(offset, Lend(out));
  });
  self.fetch = std::move(fetch);
}

void MoveHeld(const std::vector<std::pair<Held*, size_t>>& offsets,
              const nb::ndarray<uint8_t, nb::device::cpu, nb::c_contig>& buffer,
              std::optional<int> threads) {
  const auto memory = std::as_writable_bytes(std::span(buffer.data(), buffer.size()));
  std::vector<std::pair<internal::HeldTensor*, std::span<std::byte>>> places;
  places.reserve(offsets.size());
  for (const auto& [held, offset] : offsets) {
    places.emplace_back(&held->tensor, memory.subspan(std::min(offset, memory.size())));
  }
  const nb::gil_scoped_release released;
  internal::HeldTensor::MoveAll(places, MakeJob(threads));
}

}  // namespace

void BindHeld(nb::module_& module) {
  nb::class_<Held>(module, "Held")
      .def("__init__", Init, "name"_a, "dtype"_a, "shape"_a, "ranges"_a.none(), "replica_set"_a,
           "is_buffer"_a)
      .def("bind", BindMemory, "memory"_a.noconvert(), "dtype"_a)
      .def("bind_fetch", BindFetch, "strides"_a, "fetch"_a)
      .def("view", [](const Held& self) { return self.tensor.view(); });
  module.def("move_held", MoveHeld, "offsets"_a, "buffer"_a.noconvert(), "threads"_a.none());
}

}  // namespace tensorhaul::binding
