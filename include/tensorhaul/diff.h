#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/inspect.h"

namespace tensorhaul {

// What is done to one checkpoint before it is compared. The options are as for Convert.
struct DiffSide {
  std::string select{};
  // It takes the other side's config if this one has none. If it is empty, it is recognised for a
  // side whose names mostly differ from those of the other's model.
  std::string layout{};
  std::vector<std::string> rename{};
};

// Elements agree if |a - b| <= atol + rtol * |b|, or both are NaN. With a tolerance, a change of
// dtype alone is listed but is no difference.
struct DiffOptions {
  double atol = 0;
  double rtol = 0;
  JobOptions job{};
  // For both checkpoints; `weights` and `variant` pick in each that is a folder.
  SourceOptions source{};
  // The folder of a PEFT LoRA, which is merged into the first checkpoint.
  std::filesystem::path merge_lora{};
  DiffSide a{};
  DiffSide b{};
  // A subtree to keep in either side or both, whichever gives them the most names in common.
  std::string select{};
  // These patterns see the names that the other options have made.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
};

// A tensor that is not the same in both checkpoints.
struct TensorDiff {
  TensorInfo a{};
  TensorInfo b{};
  // False if it is within the tolerance.
  bool differs = true;
  // Why the values were not compared; empty if they were.
  std::string not_compared{};
  int64_t elements_beyond_tolerance = 0;
  double max_absolute_error = 0;
  double max_relative_error = 0;  // Relative to b.
  // ||a - b|| / ||b||. It is infinite if b is zero, or a NaN or an infinity has no match.
  double relative_error = 0;
  // These three are of the places where both are finite. The cosine is NaN if a norm is zero.
  double cosine = 1;
  double norm_a = 0;
  double norm_b = 0;
  int64_t nans_a = 0;
  int64_t nans_b = 0;
  int64_t infinities_a = 0;
  int64_t infinities_b = 0;
};

// A saved value that is not the same in both checkpoints. It may be absent from one.
struct ValueDiff {
  std::string path;
  std::optional<Value> a;
  std::optional<Value> b;
};

struct TENSORHAUL_API DiffResult {
  std::vector<std::string> only_in_a{};
  std::vector<std::string> only_in_b{};
  int64_t common_tensors = 0;
  std::vector<TensorDiff> changed{};  // The worst first.
  std::vector<std::string> warnings{};
  // Empty unless both checkpoints hold saved values.
  std::vector<ValueDiff> values{};

  // Only the tensors count.
  bool same() const;
  std::string Report(ReportStyle style = ReportStyle::kText, const TextOptions& text = {}) const;
};

// Compares the logical tensors of two checkpoints, whatever their formats, shardings and
// quantization.
TENSORHAUL_API DiffResult Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                               const DiffOptions& options = {});

}  // namespace tensorhaul
