// Copying and transposing. Part of simd.cc, which includes it once for each target.

inline constexpr int64_t kCacheLine = 64;

// Transposes a square of one 16-byte vector per row.
template <typename T>
HWY_INLINE void TransposeSquare(ConstRows in, Rows out) {
  const hn::Full128<T> d;
  constexpr int kSide = 16 / sizeof(T);
  hn::Vec<hn::Full128<T>> rows[kSide];
#pragma GCC unroll 16
  for (int r = 0; r < kSide; ++r) rows[r] = LoadBytes(d, in.data + (r * in.stride));
  // log2(side) perfect shuffles of the rows are a transpose.
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    hn::Vec<hn::Full128<T>> mixed[kSide];
#pragma GCC unroll 8
    for (int r = 0; r < kSide / 2; ++r) {
      mixed[2 * r] = hn::InterleaveLower(d, rows[r], rows[r + (kSide / 2)]);
      mixed[(2 * r) + 1] = hn::InterleaveUpper(d, rows[r], rows[r + (kSide / 2)]);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kSide; ++r) rows[r] = mixed[r];
  }
#pragma GCC unroll 16
  for (int r = 0; r < kSide; ++r) StoreBytes(rows[r], d, out.data + (r * out.stride));
}

template <typename T>
void TransposeAs(ConstRows in, Rows out, int64_t rows, int64_t columns) {
  constexpr int64_t kWidth = sizeof(T);
  constexpr int64_t kSide = 16 / kWidth;
  const int64_t whole_rows = rows - (rows % kSide);
  const int64_t whole_columns = columns - (columns % kSide);
  for (int64_t r = 0; r < whole_rows; r += kSide) {
    for (int64_t c = 0; c < whole_columns; c += kSide) {
      TransposeSquare<T>({in.data + (r * in.stride) + (c * kWidth), in.stride},
                         {out.data + (c * out.stride) + (r * kWidth), out.stride});
    }
  }
  for (int64_t r = whole_columns < columns ? 0 : whole_rows; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c) {
      std::memcpy(out.data + (c * out.stride) + (r * kWidth),
                  in.data + (r * in.stride) + (c * kWidth), kWidth);
    }
  }
}

void Transpose(ConstRows in, Rows out, int64_t rows, int64_t columns, int64_t width) {
  if (width == 1) {
    TransposeAs<uint8_t>(in, out, rows, columns);
  } else if (width == 2) {
    TransposeAs<uint16_t>(in, out, rows, columns);
  } else if (width == 4) {
    TransposeAs<uint32_t>(in, out, rows, columns);
  } else if (width == 8) {
    TransposeAs<uint64_t>(in, out, rows, columns);
  } else {
    ScalarKernels().transpose(in, out, rows, columns, width);
  }
}

HWY_INLINE void StreamRow(const std::byte* in, std::byte* out, int64_t bytes) {
  const hn::ScalableTag<uint8_t> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const auto to_line = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kCacheLine);
  int64_t i = std::min(bytes, to_line);
  if (i > 0) std::memcpy(out, in, i);
  for (; i + kCacheLine <= bytes; i += kCacheLine) {
    for (int64_t at = 0; at < kCacheLine; at += kLanes) {
      StreamBytes(LoadBytes(d, in + i + at), d, out + i + at);
    }
  }
  if (i < bytes) std::memcpy(out + i, in + i, bytes - i);
}

void CopyRows(ConstRows in, Rows out, int64_t rows, int64_t bytes, bool non_temporal) {
  if (!non_temporal) {
    ScalarKernels().copy_rows(in, out, rows, bytes, false);
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    StreamRow(in.data + (r * in.stride), out.data + (r * out.stride), bytes);
  }
}
