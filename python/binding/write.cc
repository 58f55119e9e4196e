#include "common.h"
#include "tensorhaul/convert.h"

namespace tensorhaul::binding {
namespace {

template <typename Source, auto kConvert>
void BindConvert(nb::module_& module) {
  module.def(
      "convert",
      [](const Source& source, const Path& destination, ConvertOptions settings,
         std::optional<int> threads, int64_t max_memory) {
        settings.job = MakeJob(threads, max_memory);
        return kConvert(source, destination, settings);
      },
      "source"_a, "destination"_a, "options"_a, "threads"_a.none(), "max_memory"_a, Released());
}

template <auto kMember>
void BindDType(nb::class_<ConvertOptions>& options, const char* name) {
  options.def_prop_rw(
      name,
      [](const ConvertOptions& self) {
        return self.*kMember ? std::optional(DTypeName(*(self.*kMember))) : std::nullopt;
      },
      [](ConvertOptions& self, const std::optional<std::string>& dtype) {
        self.*kMember = OptionalDType(dtype);
      },
      nb::for_setter(nb::arg("dtype").none()));
}

}  // namespace

void BindWrite(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("SAFETENSORS", Format::kSafetensors)
      .value("TORCH", Format::kTorch)
      .value("DCP", Format::kDcp);

  nb::class_<WriteResult>(module, "WriteResult")
      .def_ro("tensors", &WriteResult::tensors)
      .def_ro("bytes", &WriteResult::bytes)
      .def_ro("warnings", &WriteResult::warnings)
      .def_ro("layout", &WriteResult::layout)
      .def_prop_ro("quantization_errors", [](const WriteResult& self) {
        std::vector<std::tuple<std::string, double>> errors;
        errors.reserve(self.quantization_errors.size());
        for (const auto& [name, error] : self.quantization_errors) errors.emplace_back(name, error);
        return errors;
      });

  nb::class_<ConvertOptions> options(module, "ConvertOptions");
  options.def(nb::init<>())
      .def_rw("source", &ConvertOptions::source)
      .def(
          "set_format",
          [](ConvertOptions& self, std::string_view name) { self.format = ParseFormat(name); },
          "name"_a)
      .def(
          "set_quantize",
          [](ConvertOptions& self, std::string_view name) {
            self.quantize = ParseQuantization(name);
          },
          "name"_a)
      .def_rw("keep", &ConvertOptions::keep)
      .def_rw("default_keep", &ConvertOptions::default_keep)
      .def_rw("select", &ConvertOptions::select)
      .def_rw("config_from", &ConvertOptions::config_from)
      .def_rw("layout", &ConvertOptions::layout)
      .def_rw("merge_lora", &ConvertOptions::merge_lora)
      .def_rw("include", &ConvertOptions::include)
      .def_rw("exclude", &ConvertOptions::exclude)
      .def("set_experts", [](ConvertOptions& self,
                             std::string_view name) { self.experts = ParseExpertLayout(name); })
      .def_rw("rename", &ConvertOptions::rename)
      .def_rw("dequantize", &ConvertOptions::dequantize)
      .def_rw("max_shard_size", &ConvertOptions::max_shard_size)
      .def_rw("force", &ConvertOptions::force);
  BindDType<&ConvertOptions::dequantize_dtype>(options, "dequantize_dtype");
  BindDType<&ConvertOptions::dtype>(options, "dtype");

  BindConvert<Checkpoint, ConvertCheckpoint>(module);
  BindConvert<Path, Convert>(module);
}

}  // namespace tensorhaul::binding
