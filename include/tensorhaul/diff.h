#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/inspect.h"

namespace tensorhaul {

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
};

struct TENSORHAUL_API DiffResult {
  std::vector<std::string> only_in_a{};
  std::vector<std::string> only_in_b{};
  int64_t common_tensors = 0;
  std::vector<TensorDiff> changed{};
  std::vector<std::string> warnings{};

  bool same() const;
  std::string Report(ReportStyle style = ReportStyle::kText) const;
};

// Compares the logical tensors of two checkpoints, whatever their formats, shardings and
// quantization. Values that are no tensors are not compared.
TENSORHAUL_API DiffResult Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                               const DiffOptions& options = {});

}  // namespace tensorhaul
