#include "tensorhaul/diff.h"

#include <algorithm>
#include <mutex>

#include "api/adapters.h"
#include "api/opened_checkpoint.h"
#include "api/ties.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "exec/scan.h"
#include "io/store.h"
#include "kernels/measure.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;
using Pair = std::pair<const LogicalTensor*, const LogicalTensor*>;

api::OpenedCheckpoint OpenSide(const io::Location& path, SourceOptions options,
                               const io::Location& adapter, const JobOptions& job) {
  if (!path.IsFolder()) options.weights = options.variant = "";
  api::OpenedCheckpoint source = api::OpenedCheckpoint::Open(path, options, job);
  api::MergeAdapter(source, adapter, job);
  return source;
}

struct Side {
  Side(const std::filesystem::path& path, const DiffOptions& options,
       std::vector<std::string>& warnings, const io::Location& adapter = {})
      : source(OpenSide(io::Locate(path), options.source, adapter, options.job)),
        tensors(source.Understood()) {
    std::ranges::sort(tensors, NaturalLess, &LogicalTensor::name);
    for (const LogicalTensor& tensor : tensors) by_name[tensor.name] = &tensor;
    warnings.insert(warnings.end(), source.catalog.warnings.begin(), source.catalog.warnings.end());
    for (const quant::Refusal& refusal : source.quantization.refusals) {
      if (refusal.error.kind() != ErrorKind::kUnsupported) throw Error(refusal.error);
    }
    if (const std::string why = source.WhatStaysStored(); !why.empty()) {
      warnings.push_back("compared as stored: " + why);
    }
  }

  // The counterpart of the other side's tensor. A tied head that is left out is the embedding.
  const LogicalTensor* Match(const LogicalTensor& other) const {
    const auto found = by_name.find(other.name);
    return found != by_name.end() ? found->second
                                  : api::TiedEmbedding(source.catalog.config, other, tensors);
  }

  api::OpenedCheckpoint source;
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
    for (const StoredPtr& stored : tensor->stored) {
      if (!stored->unreadable.empty()) return stored->unreadable;
    }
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
    diff.elements_beyond_tolerance = deviations[g].beyond_tolerance;
    diff.max_absolute_error = deviations[g].absolute;
    diff.max_relative_error = deviations[g].relative;
    diff.differs = diff.elements_beyond_tolerance > 0 || (exact && diff.a.dtype != diff.b.dtype);
  }
  std::erase_if(result.changed, [](const TensorDiff& diff) {
    return !diff.differs && diff.max_absolute_error == 0 && diff.a.dtype == diff.b.dtype;
  });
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
  const Side left(a, options, result.warnings, io::Locate(options.merge_lora));
  const Side right(b, options, result.warnings);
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
