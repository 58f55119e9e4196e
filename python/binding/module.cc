#include "common.h"
#include "tensorhaul/version.h"

namespace tensorhaul::binding {
namespace {

// The class in tensorhaul._errors.
const char* ErrorClass(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
      return "InvalidArgumentError";
    case ErrorKind::kNotFound:
      return "NotFoundError";
    case ErrorKind::kNoSuchTensor:
      return "NoSuchTensorError";
    case ErrorKind::kExists:
      return "ExistsError";
    case ErrorKind::kAmbiguous:
      return "AmbiguousError";
    case ErrorKind::kTruncated:
    case ErrorKind::kCorrupt:
      return "CorruptError";
    case ErrorKind::kUnsupported:
      return "UnsupportedError";
    case ErrorKind::kIo:
      return "StorageError";
    case ErrorKind::kCancelled:
      break;
  }
  return "Error";
}

void TranslateError(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type =
        nb::module_::import_("tensorhaul._errors").attr(ErrorClass(error.kind()));
    const std::string_view text = error.what();
    const nb::object exception =
        type(nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace")));
    if (error.system_error() != 0) exception.attr("errno") = error.system_error();
    PyErr_SetObject(type.ptr(), exception.ptr());
  }
}

void Warn(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("tensorhaul._errors").attr("warn")(nb::make_tuple(message));
}

}  // namespace

JobOptions MakeJob(std::optional<int> threads, std::optional<int64_t> max_memory) {
  JobOptions job{.threads = threads.value_or(0)};
  job.max_memory = max_memory.value_or(job.max_memory);
  job.progress = [](const Progress&) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    return true;
  };
  job.warn = Warn;
  return job;
}

}  // namespace tensorhaul::binding

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_core, module) {
  using namespace tensorhaul;
  using namespace tensorhaul::binding;
  // Objects that outlive the interpreter are the host program's affair.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(TranslateError);
  module.def("version", &Version);
  module.def("parse_size", &ParseSize, "text"_a);
  module.def(
      "dtype_name", [](std::string_view text) { return DTypeName(ParseDType(text)); }, "text"_a);
  module.def(
      "is_floating", [](std::string_view text) { return IsFloating(ParseDType(text)); }, "dtype"_a);
  // A class is bound before the functions whose signatures name it.
  BindActivations(module);
  BindCheckpoint(module);
  BindPack(module);
  BindTree(module);
  BindViews(module);
  BindMatch(module);
  BindBatches(module);
  BindWrite(module);
  BindHeld(module);
  BindSave(module);
  BindRuns(module);
  BindRemote(module);
  BindDropIns(module);
  BindExamining(module);
}
