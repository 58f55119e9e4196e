#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "api/opened_checkpoint.h"
#include "tensorhaul/diff.h"

namespace tensorhaul::api {

// One checkpoint of a comparison, after its options.
struct ComparedSide {
  OpenedCheckpoint source;
  DiffSide options;                           // With the subtree that was chosen.
  std::vector<views::LogicalTensor> tensors;  // In natural order.
  std::vector<SavedValue> values{};
};

// Opens both, and brings their names together as the options say.
std::pair<ComparedSide, ComparedSide> OpenSides(const std::filesystem::path& a_path,
                                                const std::filesystem::path& b_path,
                                                const DiffOptions& options,
                                                std::vector<std::string>& warnings);

}  // namespace tensorhaul::api
