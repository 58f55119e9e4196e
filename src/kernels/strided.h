#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorhaul/tensor.h"

namespace tensorhaul::kernels {

// Copies a tensor of rank 1 or more and of no empty dimension. Strides count elements of `width`
// bytes. It is fastest when the last dimension is the one that is contiguous in `in`.
void CopyStrided(const Dims& shape, int64_t width, const std::byte* in, const Dims& in_strides,
                 std::byte* out, const Dims& out_strides, bool non_temporal = false);

}  // namespace tensorhaul::kernels
