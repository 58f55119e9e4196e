#include "views/reshape.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "views/arrange.h"

// Each dimension of a part runs along its own dimension of the leaf. So where dimensions are merged
// or split, a part keeps its extent along one of them, and is cut into one for each index of the
// others.
namespace tensorhaul::views {
namespace {

constexpr size_t kMaxParts = size_t{1} << 20;
// Taking apart a contiguous run of this length costs more in reads than it saves in parts.
constexpr int64_t kLongRun = 16;

void Append(std::vector<Part>& parts, Part part, const LogicalTensor& tensor) {
  if (parts.size() == kMaxParts) {
    Fail(ErrorKind::kUnsupported, "",
         "reshaping tensor {} would cut it into more than {} parts; read it, and reshape that",
         Quoted(tensor.name), kMaxParts);
  }
  parts.push_back(std::move(part));
}

bool IsContiguous(const Part& part, size_t dim) {
  return part.leaf_axes[dim] == std::ssize(part.leaf_origin) - 1 && part.spans[dim].leaf_step == 1;
}

// Makes one dimension of `dim` and the next.
void Merge(LogicalTensor& tensor, size_t dim) {
  const int64_t inner = tensor.shape[dim + 1];
  std::vector<Part> parts;
  for (const Part& part : tensor.parts) {
    const auto worth = [&](size_t d) {
      const int64_t count = part.spans[d].indices.count;
      return std::pair(count >= kLongRun && IsContiguous(part, d), count);
    };
    const size_t kept = worth(dim) > worth(dim + 1) ? dim : dim + 1;
    const size_t cut = kept == dim ? dim + 1 : dim;
    for (int64_t i = 0; i < part.spans[cut].indices.count; ++i) {
      Part piece = part;
      piece.Keep(cut, {i, 1});
      Progression& indices = piece.spans[kept].indices;
      indices.start = (piece.spans[dim].indices.start * inner) + piece.spans[dim + 1].indices.start;
      if (kept == dim && indices.count > 1) indices.step *= inner;
      piece.EraseDimension(cut);
      Append(parts, std::move(piece), tensor);
    }
  }
  tensor.parts = std::move(parts);
  tensor.shape[dim] *= inner;
  tensor.shape.erase(tensor.shape.begin() + static_cast<ptrdiff_t>(dim) + 1);
}

// Makes two dimensions of `dim`, the second of size `inner`.
void Split(LogicalTensor& tensor, size_t dim, int64_t inner) {
  std::vector<Part> parts;
  for (const Part& part : tensor.parts) {
    const Progression all = part.spans[dim].indices;
    const int64_t rows = (all.at(all.count - 1) / inner) - (all.start / inner) + 1;
    const int64_t period = inner / std::gcd(all.step, inner);
    const int64_t columns = std::min(period, all.count);
    const bool by_rows =
        rows <= columns || (IsContiguous(part, dim) && all.count / rows >= kLongRun);
    for (int64_t i = 0; i < (by_rows ? all.count : columns);) {
      const int64_t row = all.at(i) / inner;
      const int64_t column = all.at(i) % inner;
      Part piece = part;
      if (by_rows) {
        const int64_t count = std::min(all.count - i, CeilDiv(inner - column, all.step));
        piece.Keep(dim, {i, count});
        piece.spans[dim].indices.start = column;
        piece.InsertDimension(dim, row);
        i += count;
      } else {
        piece.Keep(dim, {i, CeilDiv(all.count - i, period), period});
        Progression& indices = piece.spans[dim].indices;
        indices = {row, indices.count, CeilDiv(indices.step, inner)};
        piece.InsertDimension(dim + 1, column);
        ++i;
      }
      Append(parts, std::move(piece), tensor);
    }
  }
  tensor.parts = std::move(parts);
  tensor.shape[dim] /= inner;
  tensor.shape.insert(tensor.shape.begin() + static_cast<ptrdiff_t>(dim) + 1, inner);
}

// Whether it shows all of one stored tensor that lies in one row-major piece.
bool IsDense(const LogicalTensor& tensor) {
  if (tensor.parts.size() != 1 || tensor.stored.size() != 1 || tensor.stored[0]->is_held)
    return false;
  const Part& part = tensor.parts[0];
  return part.leaf.stored && part.leaf.shape() == tensor.shape &&
         std::ranges::is_sorted(part.leaf_axes) && part.leaf.stored->chunks.size() == 1 &&
         IsRowMajor(tensor.shape, part.leaf.stored->chunks[0].Located().strides);
}

// Such bytes have any shape as they lie, so the result has one part.
void Redeclare(LogicalTensor& tensor, const Dims& shape) {
  StoredTensor stored = *tensor.parts[0].leaf.stored;
  Chunk chunk = stored.chunks[0].Located();
  chunk.box = Box::Whole(shape);
  chunk.strides = RowMajorStrides(shape);
  stored.chunks = {std::move(chunk)};
  stored.shape = shape;
  LogicalTensor whole = LogicalTensor::Of(std::make_shared<const StoredTensor>(std::move(stored)));
  tensor.shape = shape;
  tensor.parts = std::move(whole.parts);
  tensor.stored = std::move(whole.stored);
}

}  // namespace

LogicalTensor Reshaped(LogicalTensor tensor, const Dims& shape) {
  if (tensor.shape == shape) return tensor;
  CheckArrangeable(tensor);
  if (ElementCount(shape) == 0) {
    tensor.parts.clear();
    tensor.shape = shape;
    return tensor;
  }
  if (IsDense(tensor)) {
    Redeclare(tensor, shape);
    return tensor;
  }
  // The dimensions before `dim` are the result's already.
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (dim == tensor.shape.size() || (shape[dim] == 1 && tensor.shape[dim] != 1)) {
      tensor = Unsqueezed(std::move(tensor), dim);
    }
    while (tensor.shape[dim] % shape[dim] != 0) Merge(tensor, dim);
    if (tensor.shape[dim] > shape[dim]) Split(tensor, dim, tensor.shape[dim] / shape[dim]);
  }
  while (tensor.shape.size() > shape.size()) tensor = Indexed(std::move(tensor), shape.size(), 0);
  return tensor;
}

}  // namespace tensorhaul::views
