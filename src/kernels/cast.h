#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorhaul/dtype.h"

namespace tensorhaul::kernels {

// False where a cast would drop an imaginary part, or where a type packs several values in a byte.
bool CanCast(DType from, DType to);

// Converts as torch does. Returns false, with `out` unspecified, if an integer `to` cannot hold a
// value, which torch would truncate or wrap. Neither pointer needs alignment. Adds to
// `overflows` the number of finite values that are too large for a floating `to`.
[[nodiscard]] bool Cast(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
                        bool non_temporal = false, int64_t* overflows = nullptr);

int64_t CountInfiniteHalves(const std::byte* values, int64_t count);

// These work in place on `count` elements.
void SwapBytes(DType dtype, std::byte* values, int64_t count);
void Conjugate(DType dtype, std::byte* values, int64_t count);
void Negate(DType dtype, std::byte* values, int64_t count);

}  // namespace tensorhaul::kernels
