#pragma once

#include <filesystem>
#include <string>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"

namespace tensorhaul {

enum class ReportStyle {
  kText,  // For people; the wording may change.
  kJson,  // For programs; keys are only ever added.
};

// Describes a checkpoint from its headers. One whose scheme is not supported is described as
// stored.
TENSORHAUL_API std::string Inspect(const std::filesystem::path& path,
                                   const SourceOptions& options = {},
                                   ReportStyle style = ReportStyle::kText);

}  // namespace tensorhaul
