#pragma once

#include <optional>

#include "api/opened_checkpoint.h"

namespace tensorhaul::api {

// Makes `source` the model with a LoRA merged into it. `adapter` is PEFT's folder or a file in it;
// if it is empty, nothing changes. A source that holds the adapter's tensors takes only the config
// from there. Quantized weights are dequantized to `dequantize_dtype` or their own, and then
// merged.
void MergeAdapter(OpenedCheckpoint& source, const io::Location& adapter, const JobOptions& job,
                  std::optional<DType> dequantize_dtype = {});

}  // namespace tensorhaul::api
