#include "decode/copy_tile.h"

#include "base/fail.h"
#include "kernels/cast.h"
#include "kernels/strided.h"

namespace tensorhaul::decode {
namespace {

Elements MakeDense(const Elements& elements, const Dims& shape, DType dtype, Fixups fixups,
                   Scratch& scratch) {
  const int64_t count = ElementCount(shape);
  std::byte* const dense = scratch.Get(count * ElementSize(dtype));
  Dims strides = RowMajorStrides(shape);
  kernels::CopyStrided(shape, ElementSize(dtype), elements.data, elements.strides, dense, strides);
  if (fixups.swap_bytes) kernels::SwapBytes(dtype, dense, count);
  if (fixups.conjugate) kernels::Conjugate(dtype, dense, count);
  if (fixups.negate) kernels::Negate(dtype, dense, count);
  return {dense, std::move(strides)};
}

// Both sides are contiguous in the last dimension. Returns how many values overflowed.
int64_t CastRows(const plan::Copy& copy, const Dims& shape, const Elements& elements,
                 std::byte* out, const Dims& out_strides, bool non_temporal) {
  int64_t overflows = 0;
  Dims index(shape.size() - 1, 0);
  do {
    if (!kernels::Cast(copy.dtype,
                       elements.data + (Dot(index, elements.strides) * ElementSize(copy.dtype)),
                       copy.destination_dtype,
                       out + (Dot(index, out_strides) * ElementSize(copy.destination_dtype)),
                       shape.back(), non_temporal, &overflows)) {
      Fail(ErrorKind::kInvalidArgument, copy.chunk->source->name(),
           "a {} value does not fit in the destination's {}", DTypeName(copy.dtype),
           DTypeName(copy.destination_dtype));
    }
  } while (Advance(index, shape));
  return overflows;
}

}  // namespace

int64_t CopyTile(const plan::Copy& copy, const Dims& shape, Elements elements, std::byte* out,
                 bool non_temporal, Workspace& workspace) {
  const bool casts = copy.dtype != copy.destination_dtype;
  const int64_t out_width = ElementSize(copy.destination_dtype);
  if (copy.chunk->fixups.any() || (casts && elements.strides.back() != 1)) {
    elements = MakeDense(elements, shape, copy.dtype, copy.chunk->fixups, workspace.gathered);
  }
  if (casts && copy.destination_strides.back() == 1) {
    return CastRows(copy, shape, elements, out, copy.destination_strides, non_temporal);
  }
  int64_t overflows = 0;
  if (casts) {
    std::byte* const dense = workspace.values.Get(ElementCount(shape) * out_width);
    Dims strides = RowMajorStrides(shape);
    overflows = CastRows(copy, shape, elements, dense, strides, false);
    elements = {dense, std::move(strides)};
  }
  kernels::CopyStrided(shape, out_width, elements.data, elements.strides, out,
                       copy.destination_strides, non_temporal);
  return overflows;
}

}  // namespace tensorhaul::decode
