#pragma once

#include "model/export_check.h"

namespace tensorhaul::model {

// Compares names and shapes with those of weights that are known to fit the config. Unless the
// model's names are fixed, a tensor may stand for one of another name in the same layer, and
// several for one of their total size: transformers renames and fuses so on loading.
Findings CompareWithReference(const Export& tensors, const Json& config, const Listing& reference);

}  // namespace tensorhaul::model
