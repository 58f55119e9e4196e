#pragma once

#include <string>
#include <vector>

#include "catalog/catalog.h"

namespace tensorhaul::formats::deepspeed {

// The elements of some row-major tensors, one after another. Parameters are cut from its front.
class FlatVector {
 public:
  // Throws unless the tensor is row-major, and has the dtype of those before it.
  void Append(const StoredPtr& tensor);

  DType dtype() const { return pieces_.empty() ? DType::kF32 : pieces_[0]->dtype; }
  // The elements that have not been taken.
  int64_t left() const { return left_; }

  // Gives `tensor` the next `count` elements, as those from its row-major position `first` on.
  // There must be that many.
  void MoveInto(StoredTensor& tensor, int64_t first, int64_t count);
  // Passes over up to that many.
  void Skip(int64_t count);

 private:
  std::vector<StoredPtr> pieces_;
  size_t piece_ = 0;
  int64_t taken_ = 0;  // Of that piece.
  int64_t left_ = 0;
};

}  // namespace tensorhaul::formats::deepspeed
