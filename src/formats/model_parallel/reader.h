#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "formats/header_loop.h"

// Meta's consolidated.NN.pth: tensor-parallel pieces under the same names. No file records the cut.
namespace tensorhaul::formats::model_parallel {

// The whole tensors. Nothing if the folder, whose names are `entries`, has no such files, or only
// one that is complete.
std::optional<Catalog> OpenFolder(const io::Location& folder,
                                  const std::vector<std::string>& entries, const HeaderLoop& loop);

}  // namespace tensorhaul::formats::model_parallel
