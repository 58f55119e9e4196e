#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "tensorhaul/error.h"
#include "tensorhaul/job.h"
#include "tensorhaul/tensor.h"
#include "tensorhaul/value.h"

namespace tensorhaul::binding {

namespace nb = nanobind;
using namespace nb::literals;

using Path = std::filesystem::path;
using Released = nb::call_guard<nb::gil_scoped_release>;

// Python passes a tensor as its memory, of any type that is as wide, and the name of its dtype.
using Array = nb::ndarray<nb::device::cpu>;
using ConstArray = nb::ndarray<nb::device::cpu, nb::ro>;

template <typename AnyArray>
auto ViewOf(const AnyArray& array, std::string_view dtype_name) {
  const DType dtype = ParseDType(dtype_name);
  if (static_cast<int64_t>(array.itemsize()) != ElementSize(dtype)) {
    throw Error(ErrorKind::kInvalidArgument, "",
                "the memory's elements are not as wide as " + std::string(dtype_name));
  }
  return BasicTensorView<decltype(array.data())>{
      array.data(), dtype, Dims(array.shape_ptr(), array.shape_ptr() + array.ndim()),
      Dims(array.stride_ptr(), array.stride_ptr() + array.ndim())};
}

inline std::optional<DType> OptionalDType(const std::optional<std::string>& name) {
  return name ? std::optional(ParseDType(*name)) : std::nullopt;
}

// pathlib would drop one of a URL's two slashes.
inline nb::str AsStr(const Path& path) {
  return nb::steal<nb::str>(PyUnicode_DecodeFSDefault(path.c_str()));
}

inline nb::bytes AsBytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }
// It lasts as long as `bytes` does.
inline std::string_view AsText(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <typename Work>
auto WithoutGil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

// The options of a job that runs without the GIL, that Ctrl-C stops, and whose warnings are
// Python's.
JobOptions MakeJob(std::optional<int> threads, std::optional<int64_t> max_memory = {});

// To and from the descriptions of tensorhaul._pickled.values. A tensor without flags or attributes
// that `made` holds by name stands for itself.
nb::object Describe(const Value& value, const nb::dict& made);
Value ValueOf(nb::handle described);

// Each file adds its own part of the module.
void BindActivations(nb::module_& module);
void BindBatches(nb::module_& module);
void BindCheckpoint(nb::module_& module);
void BindDropIns(nb::module_& module);
void BindExamining(nb::module_& module);
void BindHeld(nb::module_& module);
void BindMatch(nb::module_& module);
void BindPack(nb::module_& module);
void BindRemote(nb::module_& module);
void BindRuns(nb::module_& module);
void BindSave(nb::module_& module);
void BindTree(nb::module_& module);
void BindViews(nb::module_& module);
void BindWrite(nb::module_& module);

}  // namespace tensorhaul::binding
