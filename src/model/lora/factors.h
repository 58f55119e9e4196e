#pragma once

#include <vector>

#include "model/lora/base_weights.h"
#include "model/lora/config.h"
#include "model/lora/keys.h"

namespace tensorhaul::model {

// Adds each module's product of factors to the weights that it adapts, and gives those. A quantized
// weight is first dequantized to its own dtype. Errors have no path, unless they are the config's.
std::vector<const views::LogicalTensor*> AddFactors(const AdapterTensors& adapter,
                                                    const LoraConfig& lora, const Json& config,
                                                    BaseWeights& base);

}  // namespace tensorhaul::model
