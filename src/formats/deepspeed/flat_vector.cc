#include "formats/deepspeed/flat_vector.h"

#include <algorithm>

#include "base/fail.h"

namespace tensorhaul::formats::deepspeed {
namespace {

// The largest box of a tensor that starts at a row-major position, and whose elements are the next
// ones, up to `most`. A range is at most two such boxes for each dimension.
Box BoxAt(const Dims& shape, const Dims& strides, int64_t position, int64_t most) {
  Box box = Box::Whole(shape);
  for (size_t d = 0; d < shape.size(); ++d) {
    box.origin[d] = position / strides[d] % shape[d];
    if (position % strides[d] == 0 && most >= strides[d]) {
      box.shape[d] = std::min(most / strides[d], shape[d] - box.origin[d]);
      break;
    }
    box.shape[d] = 1;
  }
  return box;
}

}  // namespace

void FlatVector::Append(const StoredPtr& tensor) {
  if (tensor->chunks.empty()) return;
  const Chunk& chunk = tensor->chunks[0];
  if (tensor->chunks.size() > 1 || !IsRowMajor(tensor->shape, chunk.strides) ||
      (!pieces_.empty() && tensor->dtype != dtype())) {
    Fail(ErrorKind::kCorrupt, chunk.source->name(),
         "tensor {} is not contiguous, or has another dtype than on the other ranks",
         Quoted(tensor->name));
  }
  pieces_.push_back(tensor);
  left_ += ElementCount(tensor->shape);
}

void FlatVector::MoveInto(StoredTensor& tensor, int64_t first, int64_t count) {
  const Dims strides = RowMajorStrides(tensor.shape);
  for (const int64_t end = first + count; first < end;) {
    const StoredTensor& piece = *pieces_.at(piece_);
    Chunk& chunk = tensor.chunks.emplace_back(piece.chunks[0]);
    chunk.box = BoxAt(tensor.shape, strides, first,
                      std::min(end - first, ElementCount(piece.shape) - taken_));
    chunk.strides = strides;
    chunk.offset += taken_ * ElementSize(piece.dtype);
    first += ElementCount(chunk.box.shape);
    Skip(ElementCount(chunk.box.shape));
  }
}

void FlatVector::Skip(int64_t count) {
  count = std::min(count, left_);
  left_ -= count;
  taken_ += count;
  while (piece_ < pieces_.size() && taken_ >= ElementCount(pieces_[piece_]->shape)) {
    taken_ -= ElementCount(pieces_[piece_++]->shape);
  }
}

}  // namespace tensorhaul::formats::deepspeed
