// A report crosses as its text and its JSON. Saved values go beside those, since JSON cannot hold
// them all.
#include "common.h"
#include "tensorhaul/diff.h"
#include "tensorhaul/inspect.h"
#include "tensorhaul/verify.h"

namespace tensorhaul::binding {
namespace {

using Patterns = std::vector<std::string>;

template <typename Result>
nb::class_<Result> BindReport(nb::module_& module, const char* name) {
  return nb::class_<Result>(module, name)
      .def("text", [](const Result& self) { return self.Report(); })
      .def("json", [](const Result& self) { return self.Report(ReportStyle::kJson); });
}

nb::list DescribeSide(const std::vector<ValueDiff>& values,
                      std::optional<Value> ValueDiff::* side) {
  nb::list described;
  for (const ValueDiff& diff : values)
    described.append(Describe((diff.*side).value_or(Value()), nb::dict()));
  return described;
}

}  // namespace

void BindExamining(nb::module_& module) {
  BindReport<InspectResult>(module, "InspectResult").def("values", [](const InspectResult& self) {
    nb::list described;
    for (const SavedValue& saved : self.values)
      described.append(nb::make_tuple(Describe(Value::String(saved.path), nb::dict()),
                                      Describe(saved.value, nb::dict())));
    return described;
  });
  BindReport<DiffResult>(module, "DiffResult")
      .def("values_of_a",
           [](const DiffResult& self) { return DescribeSide(self.values, &ValueDiff::a); })
      .def("values_of_b",
           [](const DiffResult& self) { return DescribeSide(self.values, &ValueDiff::b); });
  BindReport<VerifyResult>(module, "VerifyResult");
  nb::class_<DiffSide>(module, "DiffSide")
      .def(nb::init<std::string, std::string, Patterns>(), "select"_a, "layout"_a, "rename"_a);

  module.def(
      "inspect",
      [](const Path& path, const SourceOptions& source, const std::string& select,
         const Patterns& include, const Patterns& exclude, bool stats, std::optional<int> threads,
         int64_t max_memory) {
        return Examine(path,
                       {source, MakeJob(threads, max_memory), select, include, exclude, stats});
      },
      "path"_a, "source"_a, "select"_a, "include"_a, "exclude"_a, "stats"_a, "threads"_a.none(),
      "max_memory"_a, Released());
  module.def(
      "diff",
      [](const Path& a, const Path& b, double atol, double rtol, const SourceOptions& source,
         const Path& merge_lora, const DiffSide& side_a, const DiffSide& side_b,
         const std::string& select, const Patterns& include, const Patterns& exclude,
         std::optional<int> threads, int64_t max_memory) {
        return Diff(a, b,
                    {atol, rtol, MakeJob(threads, max_memory), source, merge_lora, side_a, side_b,
                     select, include, exclude});
      },
      "a"_a, "b"_a, "atol"_a, "rtol"_a, "source"_a, "merge_lora"_a, "side_a"_a, "side_b"_a,
      "select"_a, "include"_a, "exclude"_a, "threads"_a.none(), "max_memory"_a, Released());
  module.def(
      "verify",
      [](const Path& path, const SourceOptions& source, bool strict, std::optional<int> threads,
         int64_t max_memory) { return Verify(path, source, MakeJob(threads, max_memory), strict); },
      "path"_a, "source"_a, "strict"_a, "threads"_a.none(), "max_memory"_a, Released());
}

}  // namespace tensorhaul::binding
