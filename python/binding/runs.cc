#include "tensorhaul/internal/runs.h"

#include <nanobind/stl/variant.h>

#include <cstdlib>

#include "common.h"
#include "tensorhaul/internal/dcp_writer.h"

namespace tensorhaul::binding {
namespace {

using internal::DcpDraft;

std::vector<std::tuple<std::string, int64_t, int64_t>> WriteItems(
    const Path& folder, const Path& token, int64_t rank,
    const std::vector<std::variant<View, nb::bytes>>& given, std::optional<int> threads) {
  std::vector<std::variant<View, std::string>> items;
  for (const auto& item : given) {
    if (const auto* bytes = std::get_if<nb::bytes>(&item)) {
      items.emplace_back(std::string(AsText(*bytes)));
    } else {
      items.emplace_back(std::get<View>(item));
    }
  }
  const nb::gil_scoped_release released;
  std::vector<std::tuple<std::string, int64_t, int64_t>> places;
  for (const auto& [file, offset, length] :
       internal::WriteDcpItems(folder, token, rank, items, MakeJob(threads))) {
    places.emplace_back(file, offset, length);
  }
  return places;
}

// Python's exit handlers cannot change the status. glibc's may, and the others still run.
void FailAtExit() {
  on_exit(
      [](int status, void*) {
        if (status == EXIT_SUCCESS) std::exit(EXIT_FAILURE);
      },
      nullptr);
}

}  // namespace

void BindRuns(nb::module_& module) {
  module.def(
      "open_to_restore",
      [](const Path& path, std::optional<int> threads) {
        return internal::OpenToRestore(path, MakeJob(threads));
      },
      "path"_a, "threads"_a.none(), Released());
  module.def("key_types_of", internal::KeyTypesOf, "checkpoint"_a);
  module.def("tensor_types_of", internal::TensorTypesOf, "checkpoint"_a);
  module.def("fail_at_exit", FailAtExit);
  module.def("is_sharded", internal::IsSharded, "checkpoint"_a, "name"_a);

  nb::class_<internal::Step>(module, "Step")
      .def_ro("number", &internal::Step::number)
      .def_ro("is_uncommitted", &internal::Step::is_uncommitted);
  module.def(
      "step_path",
      [](const Path& folder, int64_t number) { return AsStr(internal::StepPath(folder, number)); },
      "folder"_a, "number"_a);
  module.def("list_steps", internal::ListSteps, "folder"_a, Released());
  module.def("remove_old_steps", internal::RemoveOldSteps, "folder"_a, "committed"_a, "keep"_a,
             "damaged"_a, Released());

  nb::class_<DcpDraft>(module, "DcpDraft")
      .def(nb::init<const Path&, int64_t>(), "folder"_a, "bytes"_a)
      .def_prop_ro("token", [](const DcpDraft& self) { return Path(self.token()); })
      .def("publish", [](DcpDraft& self, const nb::bytes& metadata) {
        std::string pickled(AsText(metadata));
        const nb::gil_scoped_release released;
        self.Publish(std::move(pickled), MakeJob({}));
      });
  module.def("write_dcp_items", WriteItems, "folder"_a, "token"_a, "rank"_a, "items"_a,
             "threads"_a.none());
}

}  // namespace tensorhaul::binding
