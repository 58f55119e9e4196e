#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/inspect.h"

namespace tensorhaul {

struct TENSORHAUL_API VerifyResult {
  struct Nans {
    std::string tensor;
    int64_t count = 0;
  };

  int64_t tensors = 0;
  // Bytes under a checksum. Not every format has them.
  int64_t checksummed_bytes = 0;
  // Damage: a bad structure, a missing part, a failed checksum.
  std::vector<std::string> problems{};
  std::vector<Nans> nans{};
  std::vector<std::string> warnings{};
  // Masks hold these on purpose, so they are also among the warnings, or if strict the problems.
  std::vector<Nans> infinities{};

  bool ok() const { return problems.empty() && nans.empty(); }
  std::string Report(ReportStyle style = ReportStyle::kText, const TextOptions& text = {}) const;
};

// Reads all of a checkpoint. Damage is a result; only a failure to look, such as a wrong path or
// a refused read, throws. Infinities, a model that does not fit its config, and checkpoint files of
// the folder that were not checked are warnings, or with `strict` problems.
TENSORHAUL_API VerifyResult Verify(const std::filesystem::path& path,
                                   const SourceOptions& source = {}, const JobOptions& job = {},
                                   bool strict = false);

}  // namespace tensorhaul
