#include "plan/encoded_boxes.h"

#include <algorithm>
#include <numeric>

#include "base/dtypes.h"
#include "plan/tiling.h"

namespace tensorhaul::plan {
namespace {

using quant::Encoding;

constexpr int64_t kScaleBytes = sizeof(float);
// A smaller box could end inside a group of nibbles.
constexpr int64_t kLeastBoxBytes = 2 * kernels::kNibbleGroup;

bool HasFp8Codes(const Encoding& weight) {
  return weight.codes.packing == quant::PackedInts::Packing::kElements &&
         IsFp8(weight.codes.tensor->dtype);
}

bool HasMxfp4Codes(const Encoding& weight) {
  return weight.codes.table == &quant::kE2m1 && !weight.codes.high_nibble_first &&
         weight.scale_kind != Encoding::Scales::kNumber &&
         weight.block.back() == kernels::kNibbleGroup;
}

bool IsOneProduct(const Encoding& weight, DType dtype) {
  return weight.formula == Encoding::Formula::kMultiply && weight.factor == 1 && !weight.flat &&
         !weight.zeros.tensor && !weight.group_index && !weight.nested && !weight.global_scale &&
         !weight.scales_rounded_to_output && !weight.row_divisors &&
         (weight.rounding == DType::kF32 || weight.rounding == dtype);
}

// The box of its leaf that a part shows, unless it skips indices.
std::optional<Box> LeafBoxOf(const views::Part& part) {
  Box box{part.leaf_origin, Dims(part.leaf_origin.size(), 1)};
  for (size_t d = 0; d < part.spans.size(); ++d) {
    const auto& [indices, leaf_step] = part.spans[d];
    if (indices.count == 1) continue;
    if (indices.step != 1 || leaf_step != 1) return std::nullopt;
    box.shape[part.leaf_axes[d]] = indices.count;
  }
  return box;
}

// Equal blocks that follow one another along a dimension.
struct BlockRun {
  int64_t start;
  int64_t count;
  int64_t size;
};

// The part of a block with which the indices start, the whole blocks, and the rest.
std::vector<BlockRun> BlockRunsOf(int64_t start, int64_t length, int64_t block) {
  const int64_t head = std::min(length, (block - (start % block)) % block);
  const int64_t tail = (length - head) % block;
  std::vector<BlockRun> runs = {{start, 1, head},
                                {start + head, (length - head) / block, block},
                                {start + length - tail, 1, tail}};
  std::erase_if(runs, [](const BlockRun& run) { return run.count * run.size == 0; });
  return runs;
}

EncodedBox Describe(const views::Part& part, const Box& in_leaf, const Dims& leaf_block) {
  const size_t rank = part.spans.size();
  const Encoding& weight = *part.leaf.quantized;
  const TileInputs inputs(weight, in_leaf);
  EncodedBox encoded{Box::Whole(Dims(rank, 1)), Dims(rank),   {}, &weight,
                     inputs.codes.stored,       inputs.scales};
  std::iota(encoded.order.begin(), encoded.order.end(), 0);
  std::ranges::sort(encoded.order, {}, [&](int64_t d) { return std::pair(part.leaf_axes[d], d); });
  for (const int64_t d : encoded.order) {
    const int64_t axis = part.leaf_axes[d];
    encoded.box.origin[d] = part.spans[d].indices.start;
    encoded.block.push_back(1);
    if (part.spans[d].indices.count == 1) continue;
    encoded.box.origin[d] += in_leaf.origin[axis] - part.leaf_origin[axis];
    encoded.box.shape[d] = in_leaf.shape[axis];
    encoded.block.back() = leaf_block[axis];
  }
  return encoded;
}

// With each dimension split into blocks and their elements, a slab is a box of equal blocks again.
void AddSlabs(std::vector<EncodedBox>& boxes, const views::Part& part,
              const std::vector<BlockRun>& runs, int64_t most_bytes) {
  Dims split;
  for (const BlockRun& run : runs) split.insert(split.end(), {run.count, run.size});
  // At worst, each row of a block needs a scale of its own.
  const int64_t room = most_bytes - kScaleBytes;
  const Slabs slabs(split, room - CeilDiv(room * kScaleBytes, split.back() + kScaleBytes));
  for (int64_t s = 0; s < slabs.count(); ++s) {
    const Box slab = slabs.At(s);
    Box in_leaf;
    Dims block;
    for (size_t d = 0; d < runs.size(); ++d) {
      block.push_back(slab.shape[(2 * d) + 1]);
      in_leaf.origin.push_back(runs[d].start + (slab.origin[2 * d] * runs[d].size) +
                               slab.origin[(2 * d) + 1]);
      in_leaf.shape.push_back(slab.shape[2 * d] * block.back());
    }
    boxes.push_back(Describe(part, in_leaf, block));
  }
}

bool AddBoxesOf(std::vector<EncodedBox>& boxes, const views::Part& part, DType dtype,
                int64_t most_bytes) {
  const std::optional<Box> box = LeafBoxOf(part);
  const Encoding* const weight = part.leaf.quantized.get();
  if (weight == nullptr || !box || !IsOneProduct(*weight, dtype)) return false;
  const bool has_whole_groups = box->origin.back() % kernels::kNibbleGroup == 0 &&
                                box->shape.back() % kernels::kNibbleGroup == 0;
  if (!HasFp8Codes(*weight) && !(HasMxfp4Codes(*weight) && has_whole_groups)) return false;
  std::vector<std::vector<BlockRun>> along;
  Dims counts;
  for (size_t d = 0; d < box->shape.size(); ++d) {
    along.push_back(BlockRunsOf(box->origin[d], box->shape[d], weight->block[d]));
    counts.push_back(std::ssize(along.back()));
  }
  if (ElementCount(counts) == 0) return true;
  Dims choice(counts.size(), 0);
  do {
    std::vector<BlockRun> runs;
    runs.reserve(along.size());
    for (size_t d = 0; d < along.size(); ++d) runs.push_back(along[d][choice[d]]);
    AddSlabs(boxes, part, runs, most_bytes);
  } while (Advance(choice, counts));
  return true;
}

}  // namespace

std::vector<EncodedBox> CutIntoEncodedBoxes(const views::LogicalTensor& tensor, DType dtype,
                                            int64_t most_bytes) {
  // Each of these holds every code exactly.
  const bool holds_codes = dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kF32;
  if (!holds_codes || most_bytes < kLeastBoxBytes) return {};
  std::vector<EncodedBox> boxes;
  for (const views::Part& part : tensor.parts) {
    if (!AddBoxesOf(boxes, part, dtype, most_bytes)) return {};
  }
  return boxes;
}

}  // namespace tensorhaul::plan
