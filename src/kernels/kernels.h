#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tensorhaul/dtype.h"

namespace tensorhaul::kernels {

// How a row is divided among scales: the first takes `first` elements, each later one `size`.
struct Groups {
  int64_t first;
  int64_t size;
};

struct Scaling {
  const float* scales;
  const float* zeros;  // One for each scale, or null.
  Groups groups;
  float factor = 1;
};

// A table of 16 values is stored as byte planes: the lowest byte of each value, then the next.
inline constexpr int64_t kTableEntries = 16;
// The 4-bit codes that share a table.
inline constexpr int64_t kNibbleGroup = 32;

// Integers of 1 to 8 bits in a stream of bits, the lowest first. Each stands for itself less
// `offset`.
struct FieldFormat {
  int bits = 8;
  int offset = 0;
  bool is_signed = false;    // Two's complement; only for 8 bits.
  bool interleaved = false;  // Of each eight, the even ones come first; only for 4 bits.

  // Where the stream holds field `index`.
  constexpr int64_t Position(int64_t index) const {
    return interleaved ? (index & ~7) + (index % 8 / 2) + (index % 2 * 4) : index;
  }
};

inline constexpr float kLargestE4m3 = 448;
// With an exponent byte in this range, every E2M1 code but zero is a normal bfloat16.
inline constexpr int kLowestE2m1Exponent = 2;
inline constexpr int kHighestE2m1Exponent = 252;
// The bfloat16 bits of the E2M1 codes, with 0 for the exponent of 0.5.
inline constexpr std::array<uint16_t, kTableEntries> kE2m1Bits = {
    0x0000, 0x0000, 0x0080, 0x00C0, 0x0100, 0x0140, 0x0180, 0x01C0,
    0x8000, 0x8000, 0x8080, 0x80C0, 0x8100, 0x8140, 0x8180, 0x81C0};

// Sums of squares, for a relative error. Their last bits depend on the instruction set.
struct Squares {
  double values = 0;
  double errors = 0;
};

// Of some floats. If one is NaN, `squares` is too, and the rest is unspecified.
struct Extent {
  float min;
  float max;
  float squares;  // Of the scaled values. Its last bits depend on the instruction set.
  int32_t zeros;
};

// (left right) * scale, for row-major factors that share a dimension of size `rank`.
struct Product {
  const float* left;
  const float* right;
  int64_t rank;
  float scale;
};

// Rows of bytes, `stride` bytes apart.
template <typename Byte>
struct BasicRows {
  Byte* data;
  int64_t stride;
};
using Rows = BasicRows<std::byte>;
using ConstRows = BasicRows<const std::byte>;

// The inner loops, for one instruction set. Every set gives the bits of ScalarKernels(). Byte
// pointers need no alignment. `non_temporal` allows stores that bypass the cache; call `fence`
// before another thread may read what they wrote.
struct Kernels {
  const char* name;

  // Exact. `from` is a floating type of 8 or 16 bits.
  void (*widen)(DType from, const std::byte* in, float* out, int64_t count);
  // Rounds to nearest even, and overflows as torch does. `to` is a floating type of 8 or 16 bits.
  // Returns what `largest_magnitude` would, which costs next to nothing on the way.
  uint32_t (*narrow)(DType to, const float* in, std::byte* out, int64_t count);
  // Multiplies each group by its scale. Every NaN becomes the same one, since CPUs differ there.
  void (*scale)(float* values, int64_t count, const float* scales, Groups groups);

  // Scaled E4M3 to bfloat16. Each group has a table of its results for codes 0 to 15, less 16
  // times the code; the larger codes differ from those only by a power of two, so the scale must be
  // far from the ends of the range. Returns false, with `out` unspecified, if a code is NaN.
  bool (*expand_e4m3)(const std::byte* codes, int64_t count, const std::byte* tables, Groups groups,
                      std::byte* out, bool non_temporal);
  // Looks up 4-bit codes, low nibble first. Group g uses table `table_ids[g]`, of `width` (2 or 4)
  // planes.
  void (*lookup_nibbles)(const std::byte* codes, int64_t count, const std::byte* tables,
                         const std::byte* table_ids, int64_t width, std::byte* out);
  // Pairs of E2M1 codes, each with its own exponent byte, to bfloat16. The low nibbles go to the
  // first row of `out`, and the high ones to the second. The exponents must be within the range
  // above.
  void (*expand_e2m1)(const std::byte* pairs, const std::byte* exponents, int64_t count, Rows out,
                      bool non_temporal);

  // out[c][r] = in[r][c], for elements of `width` bytes.
  void (*transpose)(ConstRows in, Rows out, int64_t rows, int64_t columns, int64_t width);
  void (*copy_rows)(ConstRows in, Rows out, int64_t rows, int64_t bytes, bool non_temporal);
  void (*fence)();

  // (code - zero) * scale * factor, with `scale`'s one NaN, rounded to bfloat16, float16 or
  // float32.
  void (*dequantize)(const float* codes, int64_t count, const Scaling& scaling, DType to,
                     std::byte* out, bool non_temporal);
  // The first `count` fields of one stream.
  void (*unpack_row)(const std::byte* in, int64_t count, FieldFormat format, float* out);
  // The unsigned field at bit `shift` of each of a row of 32-bit words. It may end in the next row.
  void (*unpack_across)(ConstRows words, int shift, int64_t count, FieldFormat format, float* out);
  // Turns tables of 16 two-byte values into byte planes.
  void (*split_planes)(const std::byte* values, int64_t tables, std::byte* out);

  // The bits of the largest magnitude, where NaN counts as larger than infinity.
  uint32_t (*largest_magnitude)(const float* values, int64_t count);
  // Multiplies, clamps and rounds finite values. The sums are of the clamped products.
  Squares (*quantize_e4m3)(const float* values, int64_t count, float multiplier, std::byte* codes);

  // Adds to a row-major matrix. The terms are summed in order from zero, with `scale`'s one NaN.
  void (*add_product)(float* values, int64_t rows, int64_t columns, const Product& product);

  // `from` is bfloat16, float16 or float32. The sum is a float, so give it a few thousand at most.
  Extent (*extent)(DType from, const std::byte* in, int64_t count, float scale);
};

const Kernels& ScalarKernels();

// Asks Highway each time, so that a test can step through the targets.
const Kernels& DispatchKernels();

inline const Kernels& BestKernels() {
  static const Kernels& best = DispatchKernels();
  return best;
}

}  // namespace tensorhaul::kernels
