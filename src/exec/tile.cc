#include "exec/tile.h"

#include "decode/copy_tile.h"
#include "decode/dequantize_tile.h"
#include "decode/scale_tile.h"
#include "exec/sum_tile.h"

namespace tensorhaul::exec {
namespace {

constexpr int64_t kInputAlignment = 64;

Dims Tail(const Dims& dims, size_t from) { return {dims.begin() + from, dims.end()}; }

std::byte* DestinationOf(const plan::Copy& copy, const Box& tile) {
  return copy.destination +
         (Dot(tile.origin, copy.destination_strides) * ElementSize(copy.destination_dtype));
}

// Makes one read for each index of the dimensions before the read axis.
void ReadPieces(const plan::Copy& copy, const Dims& shape, int64_t offset, std::byte* out,
                const Dims& out_strides, int64_t piece_elements, const TileContext& context) {
  const int64_t width = ElementSize(copy.dtype);
  IntegrityCheck::Reads reads(context.integrity, *copy.chunk);
  Dims index(copy.read_axis, 0);
  do {
    const int64_t at = offset + (Dot(index, copy.strides) * width);
    const std::span piece(out + (Dot(index, out_strides) * width), piece_elements * width);
    context.step.batch.Read(*copy.chunk->source, at, piece);
    reads.Add(at, piece);
  } while (Advance(index, shape));
}

// Where a tile's first value already lies; else null.
const std::byte* FindInPlace(const plan::Copy& copy, const Dims& shape, int64_t offset,
                             const TileContext& context) {
  const io::Source* const source = copy.chunk->source.get();
  if (source->memory() != nullptr) return source->memory() + offset;
  const int64_t width = ElementSize(copy.dtype);
  const io::Range range{source, offset, StridedExtent(shape, copy.strides) * width};
  io::Batch& batch = context.step.batch;
  const std::byte* const found =
      context.may_move_window ? batch.FindInWindow(range) : batch.Find(range);
  if (found == nullptr || !copy.chunk->record) return found;
  // The integrity check gets the same pieces as from ReadPieces.
  const size_t piece_bytes =
      StridedExtent(Tail(shape, copy.read_axis), Tail(copy.strides, copy.read_axis)) * width;
  IntegrityCheck::Reads reads(context.integrity, *copy.chunk);
  Dims index(copy.read_axis, 0);
  do {
    const int64_t at = Dot(index, copy.strides) * width;
    reads.Add(offset + at, {found + at, piece_bytes});
  } while (Advance(index, shape));
  return found;
}

void RunStoredTile(const plan::Copy& copy, const Box& tile, const TileContext& context) {
  TileBuffers& buffers = context.step.buffers;
  const int64_t width = ElementSize(copy.dtype);
  const int64_t offset = copy.offset + (Dot(tile.origin, copy.strides) * width);
  std::byte* const out = DestinationOf(copy, tile);
  const auto deliver = [&](decode::Elements elements) {
    const int64_t overflows = decode::CopyTile(copy, tile.shape, std::move(elements), out,
                                               context.non_temporal, buffers.workspace);
    if (overflows > 0)
      context.integrity.overflows().Add(*copy.name, copy.destination_dtype, overflows);
  };
  if (const std::byte* found = FindInPlace(copy, tile.shape, offset, context)) {
    deliver({found, copy.strides});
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
    ReadPieces(copy, tile.shape, offset, out, copy.destination_strides, extent, context);
    return;
  }
  Dims strides = copy.strides;
  int64_t fetched = extent;
  for (size_t d = copy.read_axis; d-- > 0;) {
    strides[d] = fetched;
    fetched *= tile.shape[d];
  }
  std::byte* const buffer = buffers.fetched.Get(fetched * width);
  ReadPieces(copy, tile.shape, offset, buffer, strides, extent, context);
  deliver({buffer, std::move(strides)});
}

// Reads the inputs that are not codes, one after another into `memory`. They leave the window
// alone, so that it need not come back to the codes for every tile.
class SideInputs {
 public:
  SideInputs(std::byte* memory, const TileContext& context) : next_(memory), context_(context) {}

  template <typename T>
  std::span<T> Read(const plan::StoredBox& input) {
    if (input.tensor == nullptr) return {};
    const int64_t bytes = input.bytes();
    std::byte* const out = next_;
    next_ += CeilDiv(bytes, kInputAlignment) * kInputAlignment;
    RunIntoBuffer(plan::PlanStoredBox(*input.tensor, input.box, input.dtype, out), context_, false);
    return {reinterpret_cast<T*>(out), bytes / sizeof(T)};
  }

 private:
  std::byte* next_;
  const TileContext& context_;
};

std::span<const std::byte> ReadCodes(const plan::StoredBox& codes, const TileContext& context) {
  const size_t bytes = codes.bytes();
  std::byte* const buffer = context.step.buffers.codes.Get(codes.bytes());
  const plan::Plan plan = plan::PlanStoredBox(*codes.tensor, codes.box, codes.dtype, buffer);
  if (const std::byte* found = FindWhole(plan, context)) return {found, bytes};
  RunIntoBuffer(plan, context, context.may_move_window);
  return {buffer, bytes};
}

void RunQuantizedTile(const plan::Copy& copy, const Box& tile, const TileContext& context) {
  const quant::Encoding& weight = *copy.quantized;
  TileBuffers& buffers = context.step.buffers;
  plan::TileInputs inputs(weight, plan::WeightBox(copy, tile));
  decode::EncodedTile encoded{weight, inputs};
  if (weight.group_index) {
    const auto index = SideInputs(buffers.group_index.Get(inputs.group_index.bytes()), context)
                           .Read<int32_t>(inputs.group_index);
    inputs.KeepGroups(weight, decode::RenumberGroups(weight, inputs, index));
    encoded.group_index = index;
  }
  int64_t room = -inputs.codes.stored.bytes();
  for (const plan::StoredBox* input : inputs.all()) room += input->bytes() + kInputAlignment;
  SideInputs side(buffers.scales.Get(room), context);
  encoded.scales = side.Read<std::byte>(inputs.scales);
  encoded.zeros = side.Read<std::byte>(inputs.zeros.stored);
  encoded.row_divisors = side.Read<float>(inputs.row_divisors);
  encoded.global_scale = side.Read<float>(inputs.global_scale);
  encoded.nested_table = side.Read<float>(inputs.nested_table);
  encoded.nested_scales = side.Read<float>(inputs.nested_scales);
  encoded.codes = ReadCodes(inputs.codes.stored, context);
  decode::DequantizeTile(copy, tile.shape, encoded, DestinationOf(copy, tile), context.non_temporal,
                         buffers.workspace);
}

}  // namespace

void RunTile(const plan::Copy& copy, const Box& tile, const TileContext& context) {
  if (copy.sum != nullptr) {
    RunSumTile(copy, tile, DestinationOf(copy, tile), context);
  } else {
    (copy.quantized != nullptr ? RunQuantizedTile : RunStoredTile)(copy, tile, context);
  }
}

void RunIntoBuffer(const plan::Plan& plan, const TileContext& context, bool may_move_window) {
  const TileContext cached{
      .step = context.step, .integrity = context.integrity, .may_move_window = may_move_window};
  for (const plan::Copy& copy : plan) {
    for (int64_t i = 0, count = copy.TileCount(); i < count; ++i)
      RunTile(copy, copy.Tile(i), cached);
  }
}

const std::byte* FindWhole(const plan::Plan& plan, const TileContext& context) {
  if (plan.size() != 1 || plan[0].chunk == nullptr) return nullptr;
  const plan::Copy& copy = plan[0];
  const bool unchanged = copy.dtype == copy.destination_dtype && !copy.chunk->fixups.any() &&
                         copy.strides == Dims{1} && copy.destination_strides == Dims{1};
  return unchanged ? FindInPlace(copy, copy.shape, copy.offset, context) : nullptr;
}

}  // namespace tensorhaul::exec
