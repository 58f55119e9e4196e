#pragma once

#include <map>
#include <vector>

#include "plan/encoded_boxes.h"
#include "tensorhaul/internal/batch_reader.h"

namespace tensorhaul::api {

// Bytes of a batch, which are a box of a tensor in row-major order.
struct BatchSegment {
  const views::LogicalTensor* tensor = nullptr;
  Box box{};
  DType dtype = DType::kU8;
  // If set, the tensor holds this weight's exponents, and the batch gets the scales that they mean.
  const quant::Encoding* exponents_of = nullptr;
  int64_t offset = 0;

  int64_t bytes() const { return ElementCount(box.shape) * ElementSize(dtype); }
};

// Cuts tensors into pieces, and packs those into batches.
class BatchLayout {
 public:
  using Batch = internal::BatchReader::Batch;

  explicit BatchLayout(const internal::BatchOptions& options) : options_(options) {}

  // The tensor must outlive this. Its pieces carry the number `request`.
  void Add(size_t request, const views::LogicalTensor& tensor, DType dtype, bool may_stay_encoded,
           const Dims& receivers);

  const std::vector<Batch>& batches() const { return batches_; }
  const std::vector<BatchSegment>& segments(size_t batch) const { return segments_[batch]; }

 private:
  void AddEncoded(size_t request, plan::EncodedBox encoded, const Dims& receivers);
  // Returns a batch that has room for a piece of this size.
  size_t BatchFor(int64_t bytes, const Dims& receivers);
  // Returns the segment's offset.
  int64_t Append(size_t batch, BatchSegment segment);
  const views::LogicalTensor* AsLogical(const StoredPtr& stored);

  internal::BatchOptions options_;
  std::vector<Batch> batches_;
  std::vector<std::vector<BatchSegment>> segments_;
  // For each set of receivers, the batch that still takes small pieces.
  std::map<Dims, size_t> open_;
  std::map<const StoredTensor*, views::LogicalTensor> codes_and_scales_;
};

}  // namespace tensorhaul::api
