#include "api/batches/batch_layout.h"

#include "plan/tiling.h"
#include "quant/tables.h"

namespace tensorhaul::api {
namespace {

using internal::BatchReader;

constexpr int64_t kAlignment = BatchReader::kAlignment;
// A part that is below this share of a batch crosses the bus sooner than a device can start on it.
constexpr int64_t kEncodedShare = 8;

}  // namespace

void BatchLayout::Add(size_t request, const views::LogicalTensor& tensor, DType dtype,
                      bool may_stay_encoded, const Dims& receivers) {
  const int64_t width = ElementSize(dtype);
  const int64_t part_bytes = ElementCount(tensor.shape) * width / std::ssize(tensor.parts);
  if (may_stay_encoded && part_bytes >= options_.batch_bytes / kEncodedShare) {
    auto boxes = plan::CutIntoEncodedBoxes(tensor, dtype, options_.batch_bytes - kAlignment);
    for (plan::EncodedBox& box : boxes) AddEncoded(request, std::move(box), receivers);
    if (!boxes.empty()) return;
  }
  const plan::Slabs slabs(tensor.shape, options_.batch_bytes / width);
  for (int64_t s = 0; s < slabs.count(); ++s) {
    Box box = slabs.At(s);
    const size_t batch = BatchFor(ElementCount(box.shape) * width, receivers);
    const int64_t offset = Append(batch, {&tensor, box, dtype});
    if (slabs.count() == 1) box = {};
    batches_[batch].pieces.push_back(
        {request, std::move(box.origin), std::move(box.shape), offset});
  }
}

void BatchLayout::AddEncoded(size_t request, plan::EncodedBox encoded, const Dims& receivers) {
  const quant::Encoding& weight = *encoded.weight;
  BatchSegment codes{AsLogical(weight.codes.tensor), encoded.codes.box, encoded.codes.dtype};
  BatchSegment scales{AsLogical(weight.scales), encoded.scales.box, encoded.scales.dtype};
  if (weight.scale_kind != quant::Encoding::Scales::kNumber) {
    scales.dtype = DType::kBF16;
    scales.exponents_of = &weight;
  }
  BatchReader::Encoded how{.order = std::move(encoded.order),
                           .block = std::move(encoded.block),
                           .codes_dtype = codes.dtype,
                           .scales_dtype = scales.dtype};
  if (weight.codes.table != nullptr) {
    how.nibble_values.assign(quant::kDoubledE2m1.begin(), quant::kDoubledE2m1.end());
  }
  const size_t batch = BatchFor(codes.bytes() + kAlignment + scales.bytes(), receivers);
  const int64_t offset = Append(batch, std::move(codes));
  how.scales_offset = Append(batch, std::move(scales));
  batches_[batch].pieces.push_back({request, std::move(encoded.box.origin),
                                    std::move(encoded.box.shape), offset, std::move(how)});
}

size_t BatchLayout::BatchFor(int64_t bytes, const Dims& receivers) {
  size_t index = batches_.size();
  if (bytes < options_.small_bytes) {
    size_t& last = open_.try_emplace(receivers, index).first->second;
    if (last != index && batches_[last].bytes + kAlignment + bytes > options_.batch_bytes) {
      last = index;
    }
    index = last;
  }
  if (index == batches_.size()) {
    batches_.push_back({receivers});
    segments_.emplace_back();
  }
  return index;
}

int64_t BatchLayout::Append(size_t batch, BatchSegment segment) {
  segment.offset = CeilDiv(batches_[batch].bytes, kAlignment) * kAlignment;
  batches_[batch].bytes = segment.offset + segment.bytes();
  return segments_[batch].emplace_back(std::move(segment)).offset;
}

const views::LogicalTensor* BatchLayout::AsLogical(const StoredPtr& stored) {
  const auto [found, is_new] = codes_and_scales_.try_emplace(stored.get());
  if (is_new) found->second = views::LogicalTensor::Of(stored);
  return &found->second;
}

}  // namespace tensorhaul::api
