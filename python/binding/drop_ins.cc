#include "common.h"
#include "tensorhaul/internal/safetensors_file.h"
#include "tensorhaul/internal/serving.h"

namespace tensorhaul::binding {
namespace {

using internal::SafetensorsFile;
using internal::SafetensorsMetadata;
using internal::ServedModel;
using ViewsByName = std::vector<std::pair<std::string, View>>;

nb::bytes SaveToBytes(const ViewsByName& tensors, const SafetensorsMetadata& metadata) {
  const internal::SharedBytes file =
      WithoutGil([&] { return internal::SaveSafetensorsBytes(tensors, metadata, MakeJob({})); });
  return nb::bytes(file.bytes.data(), file.bytes.size());
}

void BindSafetensors(nb::module_& module) {
  nb::class_<SafetensorsFile>(module, "SafetensorsFile")
      .def_static(
          "open", [](const Path& path) { return internal::OpenSafetensorsFile(path, MakeJob({})); },
          "path"_a, Released())
      .def_static(
          "of_bytes",
          [](const nb::bytes& data) {
            return internal::OpenSafetensorsBytes(
                {static_cast<const std::byte*>(data.data()), data.size()});
          },
          "data"_a, nb::keep_alive<0, 1>())
      .def_ro("checkpoint", &SafetensorsFile::checkpoint)
      .def_ro("metadata", &SafetensorsFile::metadata);
  module.def("safetensors_entry", internal::SafetensorsEntry, "info"_a);
  module.def(
      "save_safetensors_file",
      [](const ViewsByName& tensors, const SafetensorsMetadata& metadata, const Path& path) {
        internal::SaveSafetensorsFile(tensors, metadata, path, MakeJob({}));
      },
      "tensors"_a, "metadata"_a.none(), "path"_a, Released());
  module.def("save_safetensors_bytes", SaveToBytes, "tensors"_a, "metadata"_a.none());
}

std::vector<std::pair<nb::str, nb::bytes>> SideFilesOf(const Path& path,
                                                       const SourceOptions& source) {
  const auto texts = WithoutGil([&] { return internal::ReadSideFiles(path, source, MakeJob({})); });
  std::vector<std::pair<nb::str, nb::bytes>> files;
  files.reserve(texts.size());
  for (const auto& [name, text] : texts) files.emplace_back(AsStr(name), AsBytes(text));
  return files;
}

void BindServing(nb::module_& module) {
  nb::enum_<ServedModel::Head>(module, "Head")
      .value("TIED", ServedModel::Head::kTied)
      .value("OWN", ServedModel::Head::kOwn)
      .value("UNKNOWN", ServedModel::Head::kUnknown);
  nb::class_<ServedModel>(module, "ServedModel")
      .def(nb::init<bool, bool, ServedModel::Head, bool>(), "takes_codes"_a, "needs_codes"_a,
           "head"_a, "is_strict"_a);
  module.def(
      "open_to_serve",
      [](const Path& path, ConvertOptions options, const ServedModel& model,
         std::optional<int> threads) {
        options.job = MakeJob(threads);
        return internal::OpenToServe(path, std::move(options), model);
      },
      "path"_a, "options"_a, "model"_a, "threads"_a.none(), Released());
  module.def("side_files_of", SideFilesOf, "path"_a, "source"_a);
}

}  // namespace

void BindDropIns(nb::module_& module) {
  BindSafetensors(module);
  BindServing(module);
}

}  // namespace tensorhaul::binding
