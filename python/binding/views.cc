#include "tensorhaul/views.h"

#include "common.h"

namespace tensorhaul::binding {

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
      .def("reshape", &View::Reshape, "shape"_a, Released())
      .def("info", &View::info);
  module.def("compose",
             [](const std::vector<std::pair<std::string, View>>& views) { return Compose(views); });
}

}  // namespace tensorhaul::binding
