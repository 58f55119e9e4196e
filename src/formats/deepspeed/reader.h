#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "formats/header_loop.h"

// The steps that DeepSpeed's ZeRO saves, and its universal checkpoints.
namespace tensorhaul::formats::deepspeed {

// The model's state dict, with the float32 masters for the trained parameters. Nothing if the
// folder, whose names are `entries`, is no such step.
std::optional<Catalog> OpenFolder(const io::Location& folder,
                                  const std::vector<std::string>& entries, const HeaderLoop& loop);

}  // namespace tensorhaul::formats::deepspeed
