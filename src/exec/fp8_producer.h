#pragma once

#include <memory>
#include <vector>

#include "exec/producer.h"
#include "kernels/kernels.h"

namespace tensorhaul::exec {

inline constexpr int64_t kFp8Block = 128;

// Produces E4M3 codes under the tensor's name, and under name + "_scale_inv" a float32 scale for
// each square block of its last two dimensions, with the bits of transformers' Fp8Quantize.
// The values are first read as `dtype`. `errors` gets one entry for each step, and must outlive the
// writing. NaN and infinity throw, naming `path`.
std::unique_ptr<Producer> ProduceBlockFp8(views::LogicalTensor tensor, DType dtype, int64_t group,
                                          std::string path, std::vector<kernels::Squares>& errors);

}  // namespace tensorhaul::exec
