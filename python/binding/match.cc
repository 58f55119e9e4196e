#include "tensorhaul/internal/match.h"

#include <nanobind/stl/function.h>

#include "common.h"
#include "ranges.h"

namespace tensorhaul::binding {
namespace {

using internal::Match;
using internal::Matcher;
using Names = std::vector<std::string>;

// Those of internal::Parameter, with the dtype by its name.
using ParameterFields =
    std::tuple<std::string, std::string, Dims, int64_t, bool, std::string, bool>;
// A name, the tensor, and the families that it is made from.
using MadeFields = std::tuple<std::string, View, std::vector<size_t>>;

void InitMatcher(Matcher* self, const Checkpoint& checkpoint, std::vector<ParameterFields> fields,
                 const std::string& select, const Names& rename, const std::string& layout,
                 const std::string& config) {
  const nb::gil_scoped_release released;
  std::vector<internal::Parameter> parameters;
  parameters.reserve(fields.size());
  for (auto& [name, dtype, shape, tie, is_embedding, tied_to, separable] : fields) {
    parameters.push_back({std::move(name), ParseDType(dtype), std::move(shape), tie, is_embedding,
                          std::move(tied_to), separable});
  }
  new (self) Matcher(checkpoint, std::move(parameters), {select, rename, layout, config});
}

void Try(Matcher& matcher, std::vector<std::pair<size_t, std::string>> renamed,
         std::vector<MadeFields> made, const std::map<std::string, std::string>& failures) {
  internal::Translation translation{std::move(renamed)};
  for (auto& [name, view, families] : made) {
    translation.made.push_back({std::move(name), std::move(view), std::move(families)});
  }
  for (const auto& [name, reason] : failures) translation.failures.push_back({name, reason});
  matcher.Try(translation);
}

nb::dict SavedValues(const Matcher& matcher) {
  nb::dict values;
  for (const auto& [name, value] : matcher.SavedValues()) {
    values[Describe(Value::String(name), {})] = Describe(value, {});
  }
  return values;
}

Match Finish(Matcher& matcher, bool strict, Names excused, Names modules,
             const std::function<std::optional<Ranges>(size_t)>& held, std::optional<int> threads) {
  return matcher.Finish({strict, std::move(excused), std::move(modules),
                         [&](size_t position) { return ToSelection(held(position)); }},
                        MakeJob(threads));
}

}  // namespace

void BindMatch(nb::module_& module) {
  module.def("subtree", &internal::Subtree, "checkpoint"_a, "path"_a, Released());
  module.def("selected", &internal::Selected, "checkpoint"_a, "path"_a, Released());
  module.def(
      "with_adapter",
      [](const Checkpoint& checkpoint, const Path& adapter, std::optional<int> threads) {
        return internal::WithAdapter(checkpoint, adapter, MakeJob(threads));
      },
      "checkpoint"_a, "adapter"_a, "threads"_a.none(), Released());
  module.def("inserted_parts", &internal::InsertedParts);
  module.def("unwrapped_name", &internal::UnwrappedName, "name"_a);
  module.def("name_in_base_model", &internal::NameInBaseModel, "name"_a);

  nb::class_<internal::Family>(module, "Family")
      .def_ro("first_name", &internal::Family::first_name)
      .def_ro("as_stored", &internal::Family::as_stored);
  nb::class_<Match>(module, "Match")
      .def_ro("checkpoint", &Match::checkpoint)
      .def_ro("to_read", &Match::to_read)
      .def_ro("missing", &Match::missing)
      .def_ro("unexpected", &Match::unexpected)
      .def_ro("borrowed", &Match::borrowed)
      .def_ro("separated", &Match::separated)
      .def_ro("warnings", &Match::warnings);
  nb::class_<Matcher>(module, "Matcher")
      .def("__init__", InitMatcher, "checkpoint"_a, "parameters"_a, "select"_a, "rename"_a,
           "layout"_a, "config"_a)
      .def("settled", &Matcher::settled)
      .def("plain_names", &Matcher::PlainNames)
      .def("families", &Matcher::Families, Released())
      .def("members", &Matcher::Members, "family"_a)
      .def("stacked", &Matcher::Stacked, "family"_a)
      .def("try_translation", Try, "renamed"_a, "made"_a, "failures"_a, Released())
      .def("missing", &Matcher::missing)
      .def("unexpected", &Matcher::Unexpected)
      .def("saved_values", SavedValues)
      .def("finish", Finish, "strict"_a, "excused"_a, "modules"_a, "held"_a, "threads"_a.none(),
           Released());
}

}  // namespace tensorhaul::binding
