// What a DiffResult looks like, as text and as JSON.
#include <algorithm>

#include "api/reports/json_lists.h"
#include "base/dims.h"
#include "base/fail.h"
#include "tensorhaul/diff.h"

namespace tensorhaul {
namespace {

double Largest(const DiffResult& result, double TensorDiff::* error) {
  double largest = 0;
  for (const TensorDiff& diff : result.changed) largest = std::max(largest, diff.*error);
  return largest;
}

std::string ToText(const DiffResult& result) {
  std::string text;
  for (const std::string& warning : result.warnings) text += "warning: " + warning + "\n";
  // What matters comes last, where a terminal leaves it in view.
  std::vector<TensorDiff> changed = result.changed;
  std::ranges::stable_sort(changed, {}, &TensorDiff::differs);
  for (const TensorDiff& diff : changed) {
    text += fmt::format("{}: {}:", diff.differs ? "differs" : "within tolerance",
                        Printable(diff.a.name));
    if (diff.a.dtype != diff.b.dtype) {
      text +=
          fmt::format(" dtype {} against {};", DTypeName(diff.a.dtype), DTypeName(diff.b.dtype));
    }
    if (diff.a.shape != diff.b.shape) {
      text +=
          fmt::format(" shape {} against {}\n", FormatDims(diff.a.shape), FormatDims(diff.b.shape));
    } else if (!diff.not_compared.empty()) {
      text += fmt::format(" not compared: {}\n", diff.not_compared);
    } else {
      text +=
          fmt::format(" largest error {:.6g} absolute, {:.6g} relative; {} of {} elements differ\n",
                      diff.max_absolute_error, diff.max_relative_error,
                      diff.elements_beyond_tolerance, ElementCount(diff.a.shape));
    }
  }
  for (const std::string& name : result.only_in_a) text += "only in A: " + Printable(name) + "\n";
  for (const std::string& name : result.only_in_b) text += "only in B: " + Printable(name) + "\n";
  if (result.same()) {
    return text + fmt::format("all {} tensors are {}\n", result.common_tensors,
                              result.changed.empty() ? "the same" : "within the tolerance");
  }
  return text + fmt::format("{} of {} common tensors differ; {} are only in A, {} only in B\n",
                            std::ranges::count(result.changed, true, &TensorDiff::differs),
                            result.common_tensors, result.only_in_a.size(),
                            result.only_in_b.size());
}

std::string ToJson(const DiffResult& result) {
  Json changed = Json::Array();
  for (const TensorDiff& diff : result.changed) {
    const bool compared = diff.not_compared.empty();
    const auto measure = [&](Json value) { return compared ? std::move(value) : Json(); };
    Json& entry = changed.Append(Json::Object()).members().back().value;
    entry.Set("name", Json::String(diff.a.name))
        .Set("differs", Json::Bool(diff.differs))
        .Set("dtype_a", Json::String(DTypeName(diff.a.dtype)))
        .Set("dtype_b", Json::String(DTypeName(diff.b.dtype)))
        .Set("shape_a", Json::Ints(diff.a.shape))
        .Set("shape_b", Json::Ints(diff.b.shape))
        .Set("not_compared", compared ? Json() : Json::String(diff.not_compared))
        .Set("elements_beyond_tolerance", measure(Json::Int(diff.elements_beyond_tolerance)))
        .Set("max_absolute_error", measure(Json::Double(diff.max_absolute_error)))
        .Set("max_relative_error", measure(Json::Double(diff.max_relative_error)));
  }
  Json report = Json::Object();
  report.Set("same", Json::Bool(result.same()))
      .Set("common_tensors", Json::Int(result.common_tensors))
      .Set("only_in_a", api::JsonStrings(result.only_in_a))
      .Set("only_in_b", api::JsonStrings(result.only_in_b))
      .Set("max_absolute_error", Json::Double(Largest(result, &TensorDiff::max_absolute_error)))
      .Set("max_relative_error", Json::Double(Largest(result, &TensorDiff::max_relative_error)))
      .Set("changed", std::move(changed))
      .Set("warnings", api::JsonStrings(result.warnings));
  return report.Dump(2) + "\n";
}

}  // namespace

std::string DiffResult::Report(ReportStyle style) const {
  return style == ReportStyle::kJson ? ToJson(*this) : ToText(*this);
}

}  // namespace tensorhaul
