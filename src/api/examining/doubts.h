#pragma once

#include <span>
#include <string>
#include <vector>

#include "api/opened_checkpoint.h"

// What may be wrong with a checkpoint whose files are sound. `path` is what the user gave.
namespace tensorhaul::api {

// Where the tensors are not the model of the config beside them. A run, an adapter and a lone shard
// do not claim to be that model.
std::vector<std::string> MisfitsWithConfig(const OpenedCheckpoint& source,
                                           std::span<const views::LogicalTensor> tensors,
                                           const io::Location& path);

// The torch.save files in the catalog's `state_folder`, by their paths within it.
std::vector<std::string> StateFiles(const Catalog& catalog);

// The files in a folder or near its top that by their names hold weights, but none of the
// catalog's, and that are no state files.
std::vector<std::string> UnreadWeightFiles(const Catalog& catalog, const io::Location& path);

}  // namespace tensorhaul::api
