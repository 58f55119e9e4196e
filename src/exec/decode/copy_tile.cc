#include "exec/decode/copy_tile.h"

#include "base/fail.h"
#include "kernels/cast.h"
#include "kernels/strided.h"

namespace tensorhaul::exec {
namespace {

// A tile's values somewhere in memory.
struct Values {
  const std::byte* data;
  Dims strides;
};

Dims Tail(const Dims& dims, size_t from) { return {dims.begin() + from, dims.end()}; }

// Makes one read for each index of the dimensions before the read axis.
void Fetch(const plan::Copy& copy, const Dims& shape, int64_t offset, std::byte* out,
           const Dims& out_strides, int64_t piece_elements, IntegrityCheck& integrity) {
  const int64_t width = ElementSize(copy.dtype);
  Dims index(copy.read_axis, 0);
  do {
    const int64_t at = offset + (Dot(index, copy.strides) * width);
    const std::span piece(out + (Dot(index, out_strides) * width), piece_elements * width);
    copy.chunk->source->ReadAt(at, piece);
    integrity.OnRead(*copy.chunk, at, piece);
  } while (Advance(index, shape));
}

// Where a tile's first value already lies, in memory or in a mapped range; else null.
const std::byte* FindInPlace(const plan::Copy& copy, const Dims& shape, int64_t offset,
                             const TileContext& context) {
  const io::Source* const source = copy.chunk->source.get();
  if (source->memory() != nullptr) return source->memory() + offset;
  if (context.mapped_ranges == nullptr) return nullptr;
  const int64_t width = ElementSize(copy.dtype);
  const std::byte* const found =
      context.mapped_ranges->Find({source, offset, StridedExtent(shape, copy.strides) * width});
  if (found == nullptr || !copy.chunk->record) return found;
  // The integrity check gets the same pieces as from Fetch.
  const size_t piece_bytes =
      StridedExtent(Tail(shape, copy.read_axis), Tail(copy.strides, copy.read_axis)) * width;
  Dims index(copy.read_axis, 0);
  do {
    const int64_t at = Dot(index, copy.strides) * width;
    context.integrity.OnRead(*copy.chunk, offset + at, {found + at, piece_bytes});
  } while (Advance(index, shape));
  return found;
}

Values Gather(const Values& values, const Dims& shape, DType dtype, Fixups fixups,
              Scratch& scratch) {
  const int64_t count = ElementCount(shape);
  std::byte* const dense = scratch.Get(count * ElementSize(dtype));
  Dims strides = RowMajorStrides(shape);
  kernels::CopyStrided(shape, ElementSize(dtype), values.data, values.strides, dense, strides);
  if (fixups.swap_bytes) kernels::SwapBytes(dtype, dense, count);
  if (fixups.conjugate) kernels::Conjugate(dtype, dense, count);
  if (fixups.negate) kernels::Negate(dtype, dense, count);
  return {dense, std::move(strides)};
}

// Both sides are contiguous in the last dimension.
void CastRows(const plan::Copy& copy, const Dims& shape, const Values& values, std::byte* out,
              const Dims& out_strides, bool non_temporal, IntegrityCheck& integrity) {
  int64_t overflows = 0;
  Dims index(shape.size() - 1, 0);
  do {
    if (!kernels::Cast(copy.dtype,
                       values.data + (Dot(index, values.strides) * ElementSize(copy.dtype)),
                       copy.destination_dtype,
                       out + (Dot(index, out_strides) * ElementSize(copy.destination_dtype)),
                       shape.back(), non_temporal, &overflows)) {
      Fail(ErrorKind::kInvalidArgument, copy.chunk->source->name(),
           "a {} value does not fit in the destination's {}", DTypeName(copy.dtype),
           DTypeName(copy.destination_dtype));
    }
  } while (Advance(index, shape));
  integrity.overflows().Add(*copy.name, copy.destination_dtype, overflows);
}

void Deliver(const plan::Copy& copy, const Dims& shape, Values values, std::byte* out,
             const TileContext& context) {
  const bool casts = copy.dtype != copy.destination_dtype;
  const int64_t out_width = ElementSize(copy.destination_dtype);
  if (copy.chunk->fixups.any() || (casts && values.strides.back() != 1)) {
    values = Gather(values, shape, copy.dtype, copy.chunk->fixups, context.buffers.decoded);
  }
  if (casts && copy.destination_strides.back() == 1) {
    CastRows(copy, shape, values, out, copy.destination_strides, context.non_temporal,
             context.integrity);
    return;
  }
  if (casts) {
    std::byte* const dense = context.buffers.values.Get(ElementCount(shape) * out_width);
    Dims strides = RowMajorStrides(shape);
    CastRows(copy, shape, values, dense, strides, false, context.integrity);
    values = {dense, std::move(strides)};
  }
  kernels::CopyStrided(shape, out_width, values.data, values.strides, out, copy.destination_strides,
                       context.non_temporal);
}

}  // namespace

void RunStoredTile(const plan::Copy& copy, const Box& tile, const TileContext& context) {
  const int64_t width = ElementSize(copy.dtype);
  const int64_t offset = copy.offset + (Dot(tile.origin, copy.strides) * width);
  std::byte* const out = copy.destination + (Dot(tile.origin, copy.destination_strides) *
                                             ElementSize(copy.destination_dtype));
  if (const std::byte* memory = FindInPlace(copy, tile.shape, offset, context)) {
    Deliver(copy, tile.shape, {memory, copy.strides}, out, context);
    return;
  }
  const Dims piece = Tail(tile.shape, copy.read_axis);
  const Dims piece_strides = Tail(copy.strides, copy.read_axis);
  const int64_t extent = StridedExtent(piece, piece_strides);
  // The kernel's copy reads each destination line before it writes it, so a large job is faster
  // through a cached buffer and streaming stores. But a new page is in the cache from its zeroing.
  if ((!context.non_temporal || context.fresh_memory) && copy.dtype == copy.destination_dtype &&
      !copy.chunk->fixups.any() && IsRowMajor(piece, piece_strides) &&
      IsRowMajor(piece, Tail(copy.destination_strides, copy.read_axis))) {
    Fetch(copy, tile.shape, offset, out, copy.destination_strides, extent, context.integrity);
    return;
  }
  Dims strides = copy.strides;
  int64_t fetched = extent;
  for (size_t d = copy.read_axis; d-- > 0;) {
    strides[d] = fetched;
    fetched *= tile.shape[d];
  }
  std::byte* const buffer = context.buffers.fetched.Get(fetched * width);
  Fetch(copy, tile.shape, offset, buffer, strides, extent, context.integrity);
  Deliver(copy, tile.shape, {buffer, std::move(strides)}, out, context);
}

const std::byte* FindWhole(const plan::Plan& plan, const TileContext& context) {
  if (plan.size() != 1 || plan[0].chunk == nullptr) return nullptr;
  const plan::Copy& copy = plan[0];
  const bool unchanged = copy.dtype == copy.destination_dtype && !copy.chunk->fixups.any() &&
                         copy.strides == Dims{1} && copy.destination_strides == Dims{1};
  return unchanged ? FindInPlace(copy, copy.shape, copy.offset, context) : nullptr;
}

void ReadStoredBox(const StoredTensor& tensor, const Box& box, DType dtype, void* out,
                   const TileContext& context) {
  for (const plan::Copy& copy : plan::PlanStoredBox(tensor, box, dtype, out)) {
    for (int64_t i = 0, count = copy.TileCount(); i < count; ++i) {
      RunStoredTile(copy, copy.Tile(i),
                    {.buffers = context.buffers,
                     .integrity = context.integrity,
                     .mapped_ranges = context.mapped_ranges});
    }
  }
}

}  // namespace tensorhaul::exec
