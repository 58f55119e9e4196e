#include "tensorhaul/diff.h"

#include <algorithm>
#include <mutex>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "exec/scan.h"
#include "jobs/reports.h"
#include "jobs/source.h"
#include "jobs/ties.h"
#include "kernels/measure.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;
using Pair = std::pair<const LogicalTensor*, const LogicalTensor*>;

struct Side {
  Side(const std::filesystem::path& path, std::vector<std::string>& warnings)
      : source(jobs::Source::Open(path, {})),
        tensors(source.unsupported() ? source.AsStored() : source.Dequantized()) {
    std::ranges::sort(tensors, NaturalLess, &LogicalTensor::name);
    for (const LogicalTensor& tensor : tensors) by_name[tensor.name] = &tensor;
    warnings.insert(warnings.end(), source.catalog.warnings.begin(), source.catalog.warnings.end());
    if (source.unsupported()) {
      warnings.push_back(
          fmt::format("compared as stored: {}", source.quantization.problem->what()));
    }
  }

  // The counterpart of the other side's tensor. A tied head that is left out is the embedding.
  const LogicalTensor* Match(const LogicalTensor& other) const {
    const auto found = by_name.find(other.name);
    return found != by_name.end() ? found->second
                                  : jobs::TiedEmbedding(source.catalog.config, other, tensors);
  }

  jobs::Source source;
  std::vector<LogicalTensor> tensors;
  std::unordered_map<std::string_view, const LogicalTensor*> by_name;
};

// A quantized weight has no dtype of its own, so it takes that of its counterpart.
DType ReadAs(const LogicalTensor& tensor, const LogicalTensor& other) {
  const auto decoded = [](const LogicalTensor& t) {
    return t.role == LogicalTensor::Role::kDequantized;
  };
  if (decoded(tensor) && decoded(other) && tensor.dtype != other.dtype) return DType::kF32;
  return decoded(tensor) && IsWideFloat(other.dtype) ? other.dtype : tensor.dtype;
}

std::string WhyNotComparable(const LogicalTensor& a, const LogicalTensor& b) {
  if (a.declared_shape() != b.declared_shape()) return "the shapes differ";
  for (const LogicalTensor* tensor : {&a, &b}) {
    for (const formats::StoredPtr& stored : tensor->stored) {
      if (!stored->unreadable.empty()) return stored->unreadable;
    }
  }
  return kernels::AreComparable(a.dtype, b.dtype) ? "" : "the dtypes have no values in common";
}

TensorDiff Describe(const Pair& pair, const std::string& name) {
  TensorDiff diff{jobs::Describe(*pair.first), jobs::Describe(*pair.second)};
  diff.a.name = diff.b.name = name;
  diff.a.dtype = ReadAs(*pair.first, *pair.second);
  diff.b.dtype = ReadAs(*pair.second, *pair.first);
  diff.not_compared = WhyNotComparable(*pair.first, *pair.second);
  return diff;
}

void Compare(const std::vector<Pair>& pairs, const DiffOptions& options, DiffResult& result) {
  std::vector<exec::Readings> groups;
  std::vector<TensorDiff*> measured;
  exec::Audit audit(true);
  for (size_t i = 0; i < pairs.size(); ++i) {
    TensorDiff& diff = result.changed[i];
    if (!diff.not_compared.empty()) continue;
    measured.push_back(&diff);
    groups.push_back({{pairs[i].first, diff.a.dtype}, {pairs[i].second, diff.b.dtype}});
    for (const exec::Reading& reading : groups.back()) audit.Expect(*reading.tensor);
  }
  std::vector<kernels::Deviation> deviations(groups.size());
  std::mutex mutex;
  exec::Scan(groups, audit, options.job, [&](size_t g, auto runs) {
    const auto found = kernels::MeasureDeviation(groups[g][0].dtype, runs[0], groups[g][1].dtype,
                                                 runs[1], options.atol, options.rtol);
    const std::scoped_lock lock(mutex);
    deviations[g].Add(found);
  });
  const bool exact = options.atol == 0 && options.rtol == 0;
  for (size_t g = 0; g < groups.size(); ++g) {
    TensorDiff& diff = *measured[g];
    diff.elements_beyond_tolerance = deviations[g].beyond_tolerance;
    diff.max_absolute_error = deviations[g].absolute;
    diff.max_relative_error = deviations[g].relative;
    diff.differs = diff.elements_beyond_tolerance > 0 || (exact && diff.a.dtype != diff.b.dtype);
  }
  std::erase_if(result.changed, [](const TensorDiff& diff) {
    return !diff.differs && diff.max_absolute_error == 0 && diff.a.dtype == diff.b.dtype;
  });
}

double Largest(const DiffResult& result, double TensorDiff::* error) {
  double largest = 0;
  for (const TensorDiff& diff : result.changed) largest = std::max(largest, diff.*error);
  return largest;
}

std::string ToText(const DiffResult& result) {
  std::string text;
  for (const std::string& warning : result.warnings) text += "warning: " + warning + "\n";
  for (const std::string& name : result.only_in_a) text += "only in A: " + Printable(name) + "\n";
  for (const std::string& name : result.only_in_b) text += "only in B: " + Printable(name) + "\n";
  for (const TensorDiff& diff : result.changed) {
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
      .Set("only_in_a", jobs::JsonStrings(result.only_in_a))
      .Set("only_in_b", jobs::JsonStrings(result.only_in_b))
      .Set("max_absolute_error", Json::Double(Largest(result, &TensorDiff::max_absolute_error)))
      .Set("max_relative_error", Json::Double(Largest(result, &TensorDiff::max_relative_error)))
      .Set("changed", std::move(changed))
      .Set("warnings", jobs::JsonStrings(result.warnings));
  return report.Dump(2) + "\n";
}

}  // namespace

bool DiffResult::same() const {
  return only_in_a.empty() && only_in_b.empty() &&
         std::ranges::none_of(changed, &TensorDiff::differs);
}

std::string DiffResult::Report(ReportStyle style) const {
  return style == ReportStyle::kJson ? ToJson(*this) : ToText(*this);
}

DiffResult Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                const DiffOptions& options) {
  const bool valid = options.atol >= 0 && options.rtol >= 0;
  if (!valid) Fail(ErrorKind::kInvalidArgument, "", "a tolerance must be 0 or more");
  DiffResult result;
  const Side left(a, result.warnings);
  const Side right(b, result.warnings);
  std::vector<Pair> pairs;
  const auto add = [&](const std::string& name, const Pair& pair, std::vector<std::string>& lone) {
    if (pair.first == nullptr || pair.second == nullptr) {
      lone.push_back(name);
    } else {
      result.changed.push_back(Describe(pairs.emplace_back(pair), name));
    }
  };
  for (const LogicalTensor& tensor : left.tensors) {
    add(tensor.name, {&tensor, right.Match(tensor)}, result.only_in_a);
  }
  for (const LogicalTensor& tensor : right.tensors) {
    if (left.by_name.contains(tensor.name)) continue;
    add(tensor.name, {left.Match(tensor), &tensor}, result.only_in_b);
  }
  result.common_tensors = std::ssize(pairs);
  Compare(pairs, options, result);
  return result;
}

}  // namespace tensorhaul
