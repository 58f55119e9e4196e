#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "formats/header_loop.h"

// Per-rank files of any name: those that differ only in a number, and hold parts of tensors.
namespace tensorhaul::formats::torch_per_rank {

// Whether the catalog of a file shows that it is only one rank's.
bool HoldsParts(const Catalog& file);

// The set that such a file belongs to; nothing if no others are numbered like it.
std::optional<Catalog> OpenNumberedSet(const io::Location& file);

// The model's set in a folder, whose names are `entries`; nothing if it has none.
std::optional<Catalog> OpenNumberedFolder(const io::Location& folder,
                                          const std::vector<std::string>& entries,
                                          const HeaderLoop& loop);

}  // namespace tensorhaul::formats::torch_per_rank
