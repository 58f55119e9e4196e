#pragma once

#include <string>
#include <vector>

#include "model/architecture.h"

// Whether some tensors are the model that a config describes. Each finding is a sentence for a
// warning, with no path.
namespace tensorhaul::model {

struct Export {
  Listing written{};
  Listing dropped{};  // Left out at the user's wish, so never reported as missing.
};

using Findings = std::vector<std::string>;

// Parameters that ZeRO-3 has emptied. This needs no config.
Findings FindPlaceholders(const Listing& tensors);

// For tensors that mlx-lm saved: those that transformers would not take as they are.
Findings FindMlxLayouts(const Listing& tensors);

// Compares with the `reference`, which are weights that go with the config, or if there are none
// with the config's own sizes.
Findings CheckExport(Export tensors, const Json& config, const Listing& reference);

}  // namespace tensorhaul::model
