#include "catalog/coverage.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "base/fail.h"

namespace tensorhaul {
namespace {

__extension__ using Wide = unsigned __int128;
constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// A value for these words that no file can foresee.
uint64_t Scramble(std::initializer_list<uint64_t> words) {
  static const uint64_t seed = [] {
    std::random_device random;
    return (uint64_t{random()} << 32) | random();
  }();
  uint64_t x = seed;
  for (const uint64_t word : words) {
    x += word;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    x ^= x >> 31;
  }
  return x;
}

uint64_t CutValue(size_t dimension, int64_t position) {
  return Scramble({uint64_t{dimension}, static_cast<uint64_t>(position)}) % kPrime;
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

// A sum over the chunk's elements within `shape`, each scrambled with its row-major position. The
// order of a sum is free, so the file is read front to back, whatever the strides.
uint64_t Fingerprint(const Chunk& chunk, const Dims& shape, int64_t width) {
  constexpr int64_t kWindowBytes = 16 << 10;
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](size_t a, size_t b) { return chunk.strides[a] > chunk.strides[b]; });
  const auto ordered = [&](const Dims& dims) {
    Dims result;
    for (const size_t d : order) result.push_back(dims[d]);
    return result;
  };
  const Dims sizes = ordered(shape);
  const Dims strides = ordered(chunk.strides);
  const Dims positions = ordered(RowMajorStrides(shape));
  const int64_t end = StridedExtent(sizes, strides) * width;
  std::string window;
  int64_t start = 0;
  uint64_t sum = 0;
  Dims index(sizes.size(), 0);
  do {
    const int64_t at = Dot(index, strides) * width;
    if (at < start || at + width > start + std::ssize(window)) {
      start = at;
      window = chunk.source->ReadString(chunk.offset + at, std::min(kWindowBytes, end - at));
    }
    std::array<uint64_t, 2> bits{};  // No element is wider.
    std::memcpy(bits.data(), window.data() + (at - start), width);
    sum += Scramble({static_cast<uint64_t>(Dot(index, positions)), bits[0], bits[1]});
  } while (Advance(index, sizes));
  return sum;
}

// Whether two chunks of one box hold the same values; nothing if that cannot be told.
std::optional<bool> AreEqual(const Chunk& a, const Chunk& b, int64_t width) {
  if (a.fixups != b.fixups) return std::nullopt;
  Dims shape = a.box.shape;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (a.strides[d] == 0 && b.strides[d] == 0) shape[d] = 1;
  }
  const int64_t count = ElementCount(shape);
  const int64_t extent = std::max(StridedExtent(shape, a.strides), StridedExtent(shape, b.strides));
  const bool row_major = IsRowMajor(shape, a.strides) && IsRowMajor(shape, b.strides);
  if (row_major || a.strides == b.strides) {
    if (a.record && b.record && a.record->crc32 == b.record->crc32 &&
        a.record->size == b.record->size &&
        a.offset - a.record->offset == b.offset - b.record->offset) {
      return true;
    }
    const int64_t size = extent * width;
    if (extent <= count && io::SameBytes({a.source, a.offset, size}, {b.source, b.offset, size})) {
      return true;
    }
    if (row_major) return false;
  }
  // Views that overlap themselves can have any number of elements in a few bytes.
  constexpr int64_t kMaxOverlap = 64;
  if (count / kMaxOverlap > extent) return std::nullopt;
  return Fingerprint(a, shape, width) == Fingerprint(b, shape, width);
}

// Why the copies of one piece cannot be read, or nothing.
std::string Conflict(const std::vector<Chunk>& copies, int64_t element_size) {
  const Chunk& first = copies[0].Located();
  for (size_t i = 1; i < copies.size(); ++i) {
    const std::optional<bool> equal = AreEqual(first, copies[i].Located(), element_size);
    if (equal.value_or(false)) continue;
    return fmt::format("{} and {} overlap at {}, and hold {} there",
                       Quoted(copies[0].source->name()), Quoted(copies[i].source->name()),
                       FormatDims(first.box.origin),
                       equal.has_value() ? "different values" : "views that cannot be compared");
  }
  return {};
}

void KeepOneCopy(StoredTensor& tensor, std::vector<Chunk> copies, const std::string& path,
                 Compare compare) {
  tensor.spare_chunks.insert(tensor.spare_chunks.end(), copies.begin() + 1, copies.end());
  const int64_t element_size = ElementSize(tensor.dtype);
  if (copies.size() == 1) {
    tensor.chunks.push_back(std::move(copies[0]));
    return;
  }
  Chunk kept = copies[0];
  if (compare == Compare::kWhenRead && !kept.record) {
    const auto first_if_equal = [=, name = tensor.name](const std::vector<Chunk>& all) {
      const std::string conflict = Conflict(all, element_size);
      if (!conflict.empty())
        Fail(ErrorKind::kCorrupt, path, "tensor {}: {}", Quoted(name), conflict);
      return all[0].Located();
    };
    kept = Chunk::Derived(kept.box, std::move(copies), first_if_equal);
  } else if (tensor.unreadable.empty()) {
    tensor.unreadable = Conflict(copies, element_size);
    tensor.is_damaged = !tensor.unreadable.empty();
  }
  tensor.chunks.push_back(std::move(kept));
}

}  // namespace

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

Dims IntervalCounts(const Selection& selection) {
  Dims counts;
  for (const auto& intervals : selection) counts.push_back(std::ssize(intervals));
  return counts;
}

void AddPieces(StoredTensor& tensor, const Chunk& local, const Selection& selection) {
  const Dims counts = IntervalCounts(selection);
  std::vector<Dims> starts;
  for (const auto& intervals : selection) {
    Dims& at = starts.emplace_back(1, 0);
    for (const Interval& interval : intervals) at.push_back(at.back() + interval.size());
  }
  Dims index(counts.size(), 0);
  do {
    Chunk& piece = tensor.chunks.emplace_back(local);
    for (size_t d = 0; d < index.size(); ++d) {
      piece.box.origin[d] = selection[d][index[d]].start;
      piece.box.shape[d] = selection[d][index[d]].size();
      piece.offset += starts[d][index[d]] * local.strides[d] * ElementSize(tensor.dtype);
    }
  } while (Advance(index, counts));
}

void MergePieces(StoredTensor& tensor, const std::string& path, Compare compare) {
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
  tensor.chunks.reserve(pieces.size());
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
    KeepOneCopy(tensor, std::move(copies), path, compare);
  }
  CheckTiling(tensor, path);
  if (!tensor.unreadable.empty()) tensor.chunks.clear();
}

}  // namespace tensorhaul
