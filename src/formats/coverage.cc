#include "formats/coverage.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "base/fail.h"
#include "formats/zip/inflate.h"

namespace tensorhaul::formats {
namespace {

__extension__ using Wide = unsigned __int128;
constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// A value for each cut of each dimension that no file can foresee.
uint64_t CutValue(size_t dimension, int64_t position) {
  static const uint64_t seed = [] {
    std::random_device random;
    return (uint64_t{random()} << 32) | random();
  }();
  uint64_t x = seed;
  for (const uint64_t word : {uint64_t{dimension}, static_cast<uint64_t>(position)}) {
    x += word;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    x ^= x >> 31;
  }
  return x % kPrime;
}

// The box's volume, with each axis stretched at random. These add up to the tensor's own if the
// boxes tile it. If they do not, the two sides are different polynomials in the cut values, and
// agree with a chance of rank / 2^61. Comparing boxes in pairs would take quadratic time.
uint64_t StretchedVolume(const Box& box) {
  uint64_t volume = 1;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    const uint64_t side =
        kPrime + CutValue(d, box.origin[d] + box.shape[d]) - CutValue(d, box.origin[d]);
    volume = static_cast<uint64_t>(Wide{volume} * side % kPrime);
  }
  return volume;
}

bool LiesWithin(const Box& box, const Dims& shape) {
  if (box.origin.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box.origin[d] < 0 || box.shape[d] < 0 || box.shape[d] > shape[d] - box.origin[d]) {
      return false;
    }
  }
  return true;
}

// False if two chunks of one box are known to differ. Only chunks that fill their bytes, in one
// order, can be compared here.
bool MayBeEqual(const Chunk& a, const Chunk& b, int64_t element_size) {
  const int64_t extent = StridedExtent(a.box.shape, a.strides);
  const bool one_order = a.strides == b.strides ||
                         (IsRowMajor(a.box.shape, a.strides) && IsRowMajor(b.box.shape, b.strides));
  if (!one_order || a.fixups != b.fixups || extent > ElementCount(a.box.shape)) return true;
  if (a.record && b.record && a.record->crc32 == b.record->crc32 &&
      a.record->size == b.record->size &&
      a.offset - a.record->offset == b.offset - b.record->offset) {
    return true;
  }
  const int64_t size = extent * element_size;
  return zip::SameBytes({a.source, a.offset, size}, {b.source, b.offset, size});
}

// Why the copies of one piece cannot be read, or nothing.
std::string Conflict(const std::vector<Chunk>& copies, int64_t element_size) {
  const Chunk& first = copies[0].Located();
  for (size_t i = 1; i < copies.size(); ++i) {
    if (MayBeEqual(first, copies[i].Located(), element_size)) continue;
    return fmt::format("{} and {} overlap at {}, and hold different values there",
                       Quoted(copies[0].source->name()), Quoted(copies[i].source->name()),
                       FormatDims(first.box.origin));
  }
  return {};
}

void AddPiece(StoredTensor& tensor, std::vector<Chunk> copies, const std::string& path) {
  tensor.spare_chunks.insert(tensor.spare_chunks.end(), copies.begin() + 1, copies.end());
  const int64_t element_size = ElementSize(tensor.dtype);
  Chunk kept = copies[0];
  if (copies.size() > 1 && kept.locator != nullptr) {
    kept = Chunk::Deferred(kept.box, kept.source, [=, name = tensor.name] {
      const std::string conflict = Conflict(copies, element_size);
      if (!conflict.empty())
        Fail(ErrorKind::kCorrupt, path, "tensor {}: {}", Quoted(name), conflict);
      return copies[0].Located();
    });
  } else if (copies.size() > 1 && tensor.unreadable.empty()) {
    tensor.unreadable = Conflict(copies, element_size);
    tensor.is_damaged = !tensor.unreadable.empty();
  }
  tensor.chunks.push_back(std::move(kept));
}

void CheckTiling(const StoredTensor& tensor, const std::string& path) {
  const int64_t total = ElementCount(tensor.shape);
  int64_t covered = 0;
  uint64_t stretched = 0;
  for (const Chunk& chunk : tensor.chunks) {
    covered = std::min(total + 1, covered + ElementCount(chunk.box.shape));
    stretched = (stretched + StretchedVolume(chunk.box)) % kPrime;
  }
  if (covered < total) {
    Fail(ErrorKind::kCorrupt, path,
         "tensor {} of shape {} has a hole: its chunks cover only {} of its {} elements; is a "
         "rank's part missing?",
         Quoted(tensor.name), FormatDims(tensor.shape), covered, total);
  }
  if (covered > total || stretched != StretchedVolume(Box::Whole(tensor.shape))) {
    Fail(ErrorKind::kCorrupt, path, "the chunks of tensor {} of shape {} overlap{}",
         Quoted(tensor.name), FormatDims(tensor.shape),
         covered == total ? ", and leave a hole" : "");
  }
}

}  // namespace

void MergePieces(StoredTensor& tensor, const std::string& path) {
  std::vector<Chunk> pieces = std::exchange(tensor.chunks, {});
  if (!tensor.unreadable.empty()) {
    tensor.spare_chunks.insert(tensor.spare_chunks.end(), pieces.begin(), pieces.end());
    return;
  }
  std::erase_if(pieces, [](const Chunk& c) { return std::ranges::count(c.box.shape, 0) > 0; });
  for (const Chunk& piece : pieces) {
    if (!LiesWithin(piece.box, tensor.shape)) {
      Fail(ErrorKind::kCorrupt, path, "tensor {} of shape {} has a chunk of shape {} at {}",
           Quoted(tensor.name), FormatDims(tensor.shape), FormatDims(piece.box.shape),
           FormatDims(piece.box.origin));
    }
  }
  std::vector<size_t> order(pieces.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](size_t a, size_t b) {
    return std::tie(pieces[a].box.origin, pieces[a].box.shape, a) <
           std::tie(pieces[b].box.origin, pieces[b].box.shape, b);
  });
  for (size_t i = 0; i < order.size();) {
    std::vector<Chunk> copies;
    do {
      copies.push_back(std::move(pieces[order[i++]]));
    } while (i < order.size() && pieces[order[i]].box == copies[0].box);
    AddPiece(tensor, std::move(copies), path);
  }
  CheckTiling(tensor, path);
  if (!tensor.unreadable.empty()) tensor.chunks.clear();
}

}  // namespace tensorhaul::formats
