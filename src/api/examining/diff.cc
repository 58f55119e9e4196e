#include "tensorhaul/diff.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <unordered_map>

#include "api/examining/diff_sides.h"
#include "api/examining/saved_values.h"
#include "api/examining/tallies.h"
#include "api/opened_checkpoint.h"
#include "api/ties.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "exec/scan.h"
#include "io/store.h"
#include "kernels/measure.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;
using Pair = std::pair<const LogicalTensor*, const LogicalTensor*>;

// Finds the counterparts of the other side's tensors. The side must outlive it.
class Counterparts {
 public:
  explicit Counterparts(const api::ComparedSide& side) : side_(side) {
    for (const LogicalTensor& tensor : side.tensors) by_name_[tensor.name] = &tensor;
  }

  bool Has(std::string_view name) const { return by_name_.contains(name); }

  // A tied head that is left out is the embedding.
  const LogicalTensor* Of(const LogicalTensor& other) const {
    const auto found = by_name_.find(other.name);
    return found != by_name_.end()
               ? found->second
               : api::TiedEmbedding(side_.source.catalog.config, other, side_.tensors);
  }

 private:
  const api::ComparedSide& side_;
  std::unordered_map<std::string_view, const LogicalTensor*> by_name_;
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
    if (std::string why = api::WhyUnreadable(*tensor); !why.empty()) return why;
  }
  return kernels::AreComparable(a.dtype, b.dtype) ? "" : "the dtypes have no values in common";
}

TensorDiff Describe(const Pair& pair, const std::string& name) {
  TensorDiff diff{api::Describe(*pair.first), api::Describe(*pair.second)};
  diff.a.name = diff.b.name = name;
  diff.a.dtype = ReadAs(*pair.first, *pair.second);
  diff.b.dtype = ReadAs(*pair.second, *pair.first);
  diff.not_compared = WhyNotComparable(*pair.first, *pair.second);
  return diff;
}

void Record(const kernels::Deviation& found, TensorDiff& diff) {
  diff.elements_beyond_tolerance = found.beyond_tolerance;
  diff.max_absolute_error = found.absolute;
  diff.max_relative_error = found.relative;
  const long double norm_a = std::sqrt(found.a.squares);
  const long double norm_b = std::sqrt(found.b.squares);
  if (std::isinf(found.absolute)) {
    diff.relative_error = found.absolute;
  } else if (found.absolute > 0) {
    diff.relative_error = static_cast<double>(std::sqrt(found.squared_errors) / norm_b);
  }
  diff.cosine = std::clamp(static_cast<double>(found.products / (norm_a * norm_b)), -1.0, 1.0);
  diff.norm_a = static_cast<double>(norm_a);
  diff.norm_b = static_cast<double>(norm_b);
  diff.nans_a = found.a.nans;
  diff.nans_b = found.b.nans;
  diff.infinities_a = found.a.infinities;
  diff.infinities_b = found.b.infinities;
}

// An unmatched NaN or infinity is the worst, and then what could not be compared.
auto Severity(const TensorDiff& diff) {
  return std::tuple(diff.differs, std::isinf(diff.max_absolute_error), !diff.not_compared.empty(),
                    diff.relative_error);
}

std::vector<ValueDiff> CompareValues(const std::vector<SavedValue>& a,
                                     const std::vector<SavedValue>& b) {
  if (a.empty() || b.empty()) return {};
  // Keys may hold dots, so two values can have one path. They pair up in their order.
  std::multimap<std::string_view, const Value*> unmatched;
  for (const SavedValue& saved : b) unmatched.emplace(saved.path, &saved.value);
  std::vector<ValueDiff> found;
  for (const auto& [path, value] : a) {
    const auto other = unmatched.lower_bound(path);
    if (other == unmatched.end() || other->first != path) {
      found.push_back({path, value, std::nullopt});
      continue;
    }
    if (!api::AreEqual(value, *other->second)) found.push_back({path, value, *other->second});
    unmatched.erase(other);
  }
  for (const auto& [path, value] : b) {
    if (unmatched.contains(path)) found.push_back({path, std::nullopt, value});
  }
  return found;
}

void Compare(const std::vector<Pair>& pairs, const DiffOptions& options, DiffResult& result) {
  std::vector<exec::Readings> groups;
  std::vector<TensorDiff*> measured;
  exec::IntegrityCheck integrity(options.source.verify);
  for (size_t i = 0; i < pairs.size(); ++i) {
    TensorDiff& diff = result.changed[i];
    if (!diff.not_compared.empty()) continue;
    measured.push_back(&diff);
    groups.push_back({{pairs[i].first, diff.a.dtype}, {pairs[i].second, diff.b.dtype}});
  }
  std::vector<kernels::Deviation> deviations(groups.size());
  std::mutex mutex;
  exec::Scan(groups, integrity, options.job, [&](size_t g, auto runs) {
    const auto found = kernels::MeasureDeviation(groups[g][0].dtype, runs[0], groups[g][1].dtype,
                                                 runs[1], options.atol, options.rtol);
    const std::scoped_lock lock(mutex);
    deviations[g].Add(found);
  });
  const bool exact = options.atol == 0 && options.rtol == 0;
  for (size_t g = 0; g < groups.size(); ++g) {
    TensorDiff& diff = *measured[g];
    Record(deviations[g], diff);
    diff.differs = diff.elements_beyond_tolerance > 0 || (exact && diff.a.dtype != diff.b.dtype);
  }
  std::erase_if(result.changed, [](const TensorDiff& diff) {
    return !diff.differs && diff.max_absolute_error == 0 && diff.a.dtype == diff.b.dtype;
  });
  std::ranges::stable_sort(result.changed, std::greater(), Severity);
}

}  // namespace

bool DiffResult::same() const {
  return only_in_a.empty() && only_in_b.empty() &&
         std::ranges::none_of(changed, &TensorDiff::differs);
}

DiffResult Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                const DiffOptions& options) {
  const bool valid = options.atol >= 0 && options.rtol >= 0;
  if (!valid) Fail(ErrorKind::kInvalidArgument, "", "a tolerance must be 0 or more");
  const bool picks = !options.source.weights.empty() || !options.source.variant.empty();
  if (picks && io::Locate(a).IsFile() && io::Locate(b).IsFile()) {
    Fail(ErrorKind::kInvalidArgument, a.string(),
         "both are files, but `weights` and `variant` pick among those of a folder");
  }
  DiffResult result;
  const auto [left, right] = api::OpenSides(a, b, options, result.warnings);
  const Counterparts in_left(left);
  const Counterparts in_right(right);
  std::vector<Pair> pairs;
  const auto add = [&](const std::string& name, const Pair& pair, std::vector<std::string>& lone) {
    if (pair.first == nullptr || pair.second == nullptr) {
      lone.push_back(name);
    } else {
      result.changed.push_back(Describe(pairs.emplace_back(pair), name));
    }
  };
  for (const LogicalTensor& tensor : left.tensors) {
    add(tensor.name, {&tensor, in_right.Of(tensor)}, result.only_in_a);
  }
  for (const LogicalTensor& tensor : right.tensors) {
    if (in_left.Has(tensor.name)) continue;
    add(tensor.name, {in_left.Of(tensor), &tensor}, result.only_in_b);
  }
  result.common_tensors = std::ssize(pairs);
  Compare(pairs, options, result);
  result.values = CompareValues(left.values, right.values);
  return result;
}

}  // namespace tensorhaul
