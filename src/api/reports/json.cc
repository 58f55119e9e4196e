#include "api/reports/json.h"

#include <algorithm>
#include <cmath>

#include "api/examining/saved_values.h"
#include "api/reports/text.h"

namespace tensorhaul::api {
namespace {

Json StringOrNull(const std::string& text) { return text.empty() ? Json() : Json::String(text); }
Json NumberOrNull(double value) { return std::isnan(value) ? Json() : Json::Double(value); }

template <typename Items, typename Make>
Json ArrayOf(const Items& items, const Make& make) {
  Json array = Json::Array();
  for (const auto& item : items) array.Append(make(item));
  return array;
}

// Each item is a key, and what `make` takes.
template <typename Items, typename Make>
Json ObjectOf(const Items& items, const Make& make) {
  Json object = Json::Object();
  for (const auto& [key, item] : items) object.Append(make(item), key);
  return object;
}

Json JsonOfValue(const Value& value) {
  switch (value.kind) {
    case Value::Kind::kNone:
      return {};
    case Value::Kind::kBool:
      return Json::Bool(value.integer != 0);
    case Value::Kind::kInt:
      return Json::Int(value.integer);
    case Value::Kind::kFloat:
      return Json::Double(value.real);
    case Value::Kind::kString:
      return Json::String(value.text);
    case Value::Kind::kList:
    case Value::Kind::kTuple:
      return ArrayOf(value.items, JsonOfValue);
    default:
      return Json::String(Repr(value));
  }
}

Json JsonOfSubtotal(const Subtotal& totals) {
  Json entry = Json::Object();
  entry.Set("tensors", Json::Int(totals.tensors))
      .Set("parameters", Json::Int(totals.parameters))
      .Set("stored_bytes", Json::Int(totals.stored_bytes))
      .Set("bits_per_weight", Json::Double(BitsPerWeight(totals)));
  return entry;
}

Json JsonOfTensor(const InspectedTensor& tensor) {
  Json entry = Json::Object();
  entry.Set("name", Json::String(tensor.info.name))
      .Set("dtype", Json::String(DTypeName(tensor.info.dtype)))
      .Set("shape", Json::Ints(tensor.info.shape))
      .Set("scheme", StringOrNull(tensor.info.scheme))
      .Set("stored_bytes", Json::Int(tensor.info.stored_bytes));
  if (!tensor.unreadable.empty()) entry.Set("unreadable", Json::String(tensor.unreadable));
  if (const auto& stats = tensor.stats) {
    entry.Set("stats", Json::Object()
                           .Set("min", NumberOrNull(stats->min))
                           .Set("max", NumberOrNull(stats->max))
                           .Set("rms", NumberOrNull(stats->rms))
                           .Set("nans", Json::Int(stats->nans))
                           .Set("infinities", Json::Int(stats->infinities))
                           .Set("zeros", Json::Int(stats->zeros)));
  }
  return entry;
}

Json JsonOfOutlier(const Outlier& outlier) {
  return Json::Object()
      .Set("name", Json::String(outlier.name))
      .Set("rms", Json::Double(outlier.rms))
      .Set("typical_rms", Json::Double(outlier.typical_rms));
}

Json JsonOfAdapter(const AdapterInfo& adapter) {
  return Json::Object()
      .Set("type", StringOrNull(adapter.type))
      .Set("base", StringOrNull(adapter.base))
      .Set("rank", adapter.rank ? Json::Int(*adapter.rank) : Json())
      .Set("alpha", adapter.alpha ? Json::Double(*adapter.alpha) : Json());
}

Json JsonOfTensorDiff(const TensorDiff& diff) {
  const auto measure = [&](Json value) {
    return diff.not_compared.empty() ? std::move(value) : Json();
  };
  Json entry = Json::Object();
  entry.Set("name", Json::String(diff.a.name))
      .Set("differs", Json::Bool(diff.differs))
      .Set("dtype_a", Json::String(DTypeName(diff.a.dtype)))
      .Set("dtype_b", Json::String(DTypeName(diff.b.dtype)))
      .Set("shape_a", Json::Ints(diff.a.shape))
      .Set("shape_b", Json::Ints(diff.b.shape))
      .Set("not_compared", StringOrNull(diff.not_compared))
      .Set("elements_beyond_tolerance", measure(Json::Int(diff.elements_beyond_tolerance)))
      .Set("max_absolute_error", measure(Json::Double(diff.max_absolute_error)))
      .Set("max_relative_error", measure(Json::Double(diff.max_relative_error)))
      .Set("relative_error", measure(Json::Double(diff.relative_error)))
      .Set("cosine", measure(NumberOrNull(diff.cosine)))
      .Set("norm_a", measure(Json::Double(diff.norm_a)))
      .Set("norm_b", measure(Json::Double(diff.norm_b)))
      .Set("nans_a", measure(Json::Int(diff.nans_a)))
      .Set("nans_b", measure(Json::Int(diff.nans_b)))
      .Set("infinities_a", measure(Json::Int(diff.infinities_a)))
      .Set("infinities_b", measure(Json::Int(diff.infinities_b)));
  return entry;
}

Json JsonOfValueDiff(const ValueDiff& diff) {
  Json entry = Json::Object();
  entry.Set("path", Json::String(diff.path));
  if (diff.a) entry.Set("a", JsonOfValue(*diff.a));
  if (diff.b) entry.Set("b", JsonOfValue(*diff.b));
  return entry;
}

double Largest(const DiffResult& result, double TensorDiff::* error) {
  double largest = 0;
  for (const TensorDiff& diff : result.changed) largest = std::max(largest, diff.*error);
  return largest;
}

}  // namespace

Json ToJson(const InspectResult& result) {
  Json report = Json::Object();
  report.Set("path", Json::String(result.path))
      .Set("format", Json::String(result.format))
      .Set("files", Json::Int(result.files))
      .Set("quant_method", StringOrNull(result.quant_method))
      .Set("schemes", ObjectOf(result.schemes, JsonOfSubtotal))
      .Set("parameters", Json::Int(result.parameters))
      .Set("model_parameters", Json::Int(result.model_parameters))
      .Set("stored_bytes", Json::Int(result.stored_bytes))
      .Set("dequantized_bytes", Json::Int(result.dequantized_bytes))
      .Set("subtrees", ObjectOf(result.subtrees, JsonOfSubtotal))
      .Set("metadata", ObjectOf(result.metadata, Json::String))
      .Set("values", ObjectOf(result.values, JsonOfValue))
      .Set("adapter", result.adapter ? JsonOfAdapter(*result.adapter) : Json())
      .Set("outliers", ArrayOf(result.outliers, JsonOfOutlier))
      .Set("warnings", ArrayOf(result.warnings, Json::String))
      .Set("tensors", ArrayOf(result.tensors, JsonOfTensor));
  return report;
}

Json ToJson(const DiffResult& result) {
  Json report = Json::Object();
  report.Set("same", Json::Bool(result.same()))
      .Set("common_tensors", Json::Int(result.common_tensors))
      .Set("only_in_a", ArrayOf(result.only_in_a, Json::String))
      .Set("only_in_b", ArrayOf(result.only_in_b, Json::String))
      .Set("max_absolute_error", Json::Double(Largest(result, &TensorDiff::max_absolute_error)))
      .Set("max_relative_error", Json::Double(Largest(result, &TensorDiff::max_relative_error)))
      .Set("changed", ArrayOf(result.changed, JsonOfTensorDiff))
      .Set("values", ArrayOf(result.values, JsonOfValueDiff))
      .Set("warnings", ArrayOf(result.warnings, Json::String));
  return report;
}

Json ToJson(const VerifyResult& result) {
  Json report = Json::Object();
  report.Set("ok", Json::Bool(result.ok()))
      .Set("tensors", Json::Int(result.tensors))
      .Set("checksummed_bytes", Json::Int(result.checksummed_bytes))
      .Set("problems", ArrayOf(result.problems, Json::String))
      .Set("nans", ObjectOf(result.nans, Json::Int))
      .Set("infinities", ObjectOf(result.infinities, Json::Int))
      .Set("warnings", ArrayOf(result.warnings, Json::String));
  return report;
}

}  // namespace tensorhaul::api
