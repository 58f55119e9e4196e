#include "tensorhaul/activations.h"

#include "common.h"

namespace tensorhaul::binding {
namespace {

using Octets = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;

// The number of rows, and their bytes.
std::optional<std::pair<int64_t, Octets>> NextBatch(ActivationBatches& batches) {
  std::optional<Tensor> next;
  {
    const nb::gil_scoped_release released;
    next = batches.Next();
  }
  if (!next) return std::nullopt;
  auto* const batch = new Tensor(std::move(*next));
  const nb::capsule owner(batch, [](void* it) noexcept { delete static_cast<Tensor*>(it); });
  return std::pair(batch->shape()[0],
                   Octets(batch->data(), {static_cast<size_t>(batch->size_bytes())}, owner));
}

}  // namespace

void BindActivations(nb::module_& module) {
  nb::class_<ActivationWriter>(module, "ActivationWriter")
      .def(
          "__init__",
          [](ActivationWriter* self, const Path& path, std::optional<int> threads) {
            new (self) ActivationWriter(path, MakeJob(threads));
          },
          "path"_a, "threads"_a.none())
      .def(
          "append",
          [](ActivationWriter& self, const ConstArray& batch, std::string_view dtype) {
            self.Append(ViewOf(batch, dtype));
          },
          "batch"_a.noconvert(), "dtype"_a, Released())
      .def_prop_ro("rows", &ActivationWriter::rows)
      .def("commit", &ActivationWriter::Commit, Released())
      .def("discard", &ActivationWriter::Discard, Released());

  nb::class_<ActivationBatches>(module, "ActivationBatches").def("next", NextBatch);

  nb::class_<ActivationReader>(module, "ActivationReader")
      .def(nb::init<const Path&>(), "path"_a)
      .def_prop_ro("dtype", [](const ActivationReader& self) { return DTypeName(self.dtype()); })
      .def_prop_ro("shape", &ActivationReader::shape)
      .def(
          "batches",
          [](const ActivationReader& self, int64_t batch_size, std::optional<Dims> indices,
             bool read_ahead, std::optional<int> threads) {
            return self.Batches({batch_size, std::move(indices), read_ahead, threads.value_or(0)});
          },
          "batch_size"_a, "indices"_a.none(), "read_ahead"_a, "threads"_a.none());
}

}  // namespace tensorhaul::binding
