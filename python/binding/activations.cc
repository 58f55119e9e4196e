#include "tensorhaul/activations.h"

#include "common.h"
#include "tensorhaul/internal/calls.h"

namespace tensorhaul::binding {
namespace {

using Octets = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;

Octets OctetsOf(Tensor tensor) {
  auto* const held = new Tensor(std::move(tensor));
  const nb::capsule owner(held, [](void* it) noexcept { delete static_cast<Tensor*>(it); });
  return Octets(held->data(), {static_cast<size_t>(held->size_bytes())}, owner);
}

// The number of rows, and their bytes.
std::optional<std::pair<int64_t, Octets>> NextBatch(ActivationBatches& batches) {
  std::optional<Tensor> next = WithoutGil([&] { return batches.Next(); });
  if (!next) return std::nullopt;
  const int64_t rows = next->shape()[0];
  return std::pair(rows, OctetsOf(std::move(*next)));
}

void AppendCall(internal::CallWriter& writer, const std::string& module, nb::handle described,
                const std::vector<std::pair<ConstArray, std::string>>& tensors) {
  Value arguments = ValueOf(described);
  std::vector<ConstTensorView> views;
  views.reserve(tensors.size());
  for (const auto& [memory, dtype] : tensors) views.push_back(ViewOf(memory, dtype));
  const nb::gil_scoped_release released;
  writer.Append(module, std::move(arguments), views);
}

// The bytes, the dtype, the shape and the strides.
using ArgumentFields = std::tuple<Octets, std::string_view, Dims, Dims>;

std::pair<nb::object, std::vector<ArgumentFields>> ReadCall(const internal::CallReader& reader,
                                                            int64_t position,
                                                            std::optional<int> threads) {
  internal::Call call = WithoutGil([&] { return reader.Read(position, MakeJob(threads)); });
  std::vector<ArgumentFields> tensors;
  tensors.reserve(call.tensors.size());
  for (auto& [elements, shape, strides] : call.tensors) {
    const std::string_view dtype = DTypeName(elements.dtype());
    tensors.emplace_back(OctetsOf(std::move(elements)), dtype, shape, strides);
  }
  return {Describe(call.arguments, {}), std::move(tensors)};
}

void BindCalls(nb::module_& module) {
  using internal::CallReader;
  using internal::CallWriter;
  module.def("outermost_matches", internal::OutermostMatches, "pattern"_a, "module_names"_a);
  nb::class_<CallWriter>(module, "CallWriter")
      .def(
          "__init__",
          [](CallWriter* self, const Path& folder) { new (self) CallWriter(folder, MakeJob({})); },
          "folder"_a)
      .def("add_module", &CallWriter::AddModule, "module"_a)
      .def("append", AppendCall, "module"_a, "arguments"_a, "tensors"_a.noconvert())
      .def("commit", &CallWriter::Commit, Released())
      .def("discard", &CallWriter::Discard, Released());
  nb::class_<CallReader>(module, "CallReader")
      .def(nb::init<const Path&, const std::string&>(), "folder"_a, "module"_a, Released())
      .def("__len__", &CallReader::size)
      .def_prop_ro("data_path", [](const CallReader& self) { return AsStr(self.data_path()); })
      .def("read", ReadCall, "position"_a, "threads"_a.none());
}

}  // namespace

void BindActivations(nb::module_& module) {
  BindCalls(module);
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
      .def(nb::init<const Path&>(), "path"_a, Released())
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
