#pragma once

#include <string>
#include <vector>

#include "model/lora/config.h"
#include "model/lora/keys.h"

namespace tensorhaul::model {

// The tensors of the model that was trained: the base's, with all that the adapter adds or
// replaces. A head that no longer equals its embedding is among them. `config` may be null, and
// follows a grown vocabulary. No data moves. Errors and warnings have no path, unless they are the
// adapter's config's.
std::vector<views::LogicalTensor> MergeLora(std::vector<views::LogicalTensor> tensors,
                                            const AdapterTensors& adapter, const LoraConfig& lora,
                                            Json& config, std::vector<std::string>& warnings);

}  // namespace tensorhaul::model
