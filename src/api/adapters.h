#pragma once

#include <optional>

#include "api/opened_checkpoint.h"

namespace tensorhaul::api {

// Merges a LoRA into some dequantized `tensors` of `source`, whose config and list of stored
// tensors follow. `adapter` is PEFT's folder or a file in it. If the tensors hold the adapter's,
// only the config is taken from there. Quantized weights are rounded to `dequantize_dtype` or their
// own first.
std::vector<views::LogicalTensor> MergeAdapter(std::vector<views::LogicalTensor> tensors,
                                               OpenedCheckpoint& source,
                                               const io::Location& adapter, const JobOptions& job,
                                               std::vector<std::string>& warnings,
                                               std::optional<DType> dequantize_dtype = {});

// Makes all of `source` the merged model. If `adapter` is empty, nothing changes.
void MergeAdapter(OpenedCheckpoint& source, const io::Location& adapter, const JobOptions& job);

}  // namespace tensorhaul::api
