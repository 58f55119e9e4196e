// Decoding by table look-up. Part of simd.cc, which includes it once for each target.

using Bytes16 = hn::Full128<uint8_t>;
using TableBytes = hn::FixedTag<uint8_t, TENSORHAUL_HAS_AVX2 ? 32 : 16>;
using TableVec = hn::Vec<TableBytes>;
inline constexpr int64_t kTableLanes = hn::MaxLanes(TableBytes());

// Loads bytes so that interleaving them keeps their order.
HWY_INLINE TableVec LoadForInterleaving(const std::byte* bytes) {
  const TableVec loaded = LoadBytes(TableBytes(), bytes);
#if TENSORHAUL_HAS_AVX2
  // Interleaving works within each 16 bytes, so the middle quarters change places first.
  return TableVec{_mm256_permute4x64_epi64(loaded.raw, 0xD8)};
#else
  return loaded;
#endif
}

template <bool kStream>
HWY_INLINE void ExpandLanes(const std::byte* codes, TableVec low_plane, TableVec high_plane,
                            TableVec& largest, std::byte* out) {
  const TableBytes d;
  const hn::Repartition<uint16_t, TableBytes> d16;
  const TableVec code = LoadForInterleaving(codes);
  const TableVec magnitude = hn::And(code, hn::Set(d, 0x7F));
  largest = hn::Max(largest, magnitude);
  // Subnormal codes are their own entry; the others share entries 8 to 15.
  TableVec entry = hn::Or(magnitude, hn::Min(magnitude, hn::Set(d, 8)));
  if constexpr (!HWY_ARCH_X86) entry = hn::And(entry, hn::Set(d, 15));  // x86 ignores the rest.
  const TableVec low = hn::TableLookupBytes(low_plane, entry);
  const TableVec high = hn::Xor(hn::TableLookupBytes(high_plane, entry), hn::Xor(code, magnitude));
  const TableVec zero = hn::Zero(d);
  const auto first =
      hn::Add(hn::BitCast(d16, hn::InterleaveLower(d, low, high)),
              hn::ShiftLeft<4>(hn::BitCast(d16, hn::InterleaveLower(d, magnitude, zero))));
  const auto second =
      hn::Add(hn::BitCast(d16, hn::InterleaveUpper(d, low, high)),
              hn::ShiftLeft<4>(hn::BitCast(d16, hn::InterleaveUpper(d, magnitude, zero))));
  if constexpr (kStream) {
    StreamBytes(first, d16, out);
    StreamBytes(second, d16, out + kTableLanes);
  } else {
    StoreBytes(first, d16, out);
    StoreBytes(second, d16, out + kTableLanes);
  }
}

bool ExpandE4m3(const std::byte* codes, int64_t count, const std::byte* tables, Groups groups,
                std::byte* out, bool non_temporal) {
  const TableBytes d;
  TableVec largest = hn::Zero(d);
  const auto next_plane = [&]() HWY_ATTR {
    tables += kTableEntries;
    return hn::LoadDup128(d, reinterpret_cast<const uint8_t*>(tables - kTableEntries));
  };
  // Streaming pays only for whole cache lines.
  const auto streams_at = [&](int64_t i) {
    return non_temporal && reinterpret_cast<uintptr_t>(out + (2 * i)) % kCacheLine == 0;
  };
  int64_t i = 0;
  // The usual block is so short that the general loop's bookkeeping would show.
  constexpr int64_t kUsual = 128;
  if (groups.first == kUsual && groups.size == kUsual && streams_at(0)) {
    for (; i + kUsual <= count; i += kUsual) {
      const TableVec low = next_plane();
      const TableVec high = next_plane();
#pragma GCC unroll 8
      for (int64_t at = 0; at < kUsual; at += kTableLanes) {
        ExpandLanes<true>(codes + i + at, low, high, largest, out + (2 * (i + at)));
      }
    }
  }
  for (int64_t size = groups.first; i < count; size = groups.size) {
    const int64_t end = i + std::min(size, count - i);
    const TableVec low = next_plane();
    const TableVec high = next_plane();
    if (streams_at(i)) {
      for (; i + kTableLanes <= end; i += kTableLanes) {
        ExpandLanes<true>(codes + i, low, high, largest, out + (2 * i));
      }
    }
    for (; i + kTableLanes <= end; i += kTableLanes) {
      ExpandLanes<false>(codes + i, low, high, largest, out + (2 * i));
    }
    if (i == end) continue;
    std::byte rest[kTableLanes] = {};
    std::byte values[2 * kTableLanes];
    std::memcpy(rest, codes + i, end - i);
    ExpandLanes<false>(rest, low, high, largest, values);
    std::memcpy(out + (2 * i), values, 2 * (end - i));
    i = end;
  }
  return hn::AllFalse(d, hn::Eq(largest, hn::Set(d, 0x7F)));
}

// Writes the 16 values of `entries`.
template <int64_t kWidth>
HWY_INLINE void LookupLanes(hn::Vec<Bytes16> entries, const std::byte* table, std::byte* out) {
  const Bytes16 d;
  hn::Vec<Bytes16> pairs[kWidth];
  for (int64_t plane = 0; plane < kWidth; plane += 2) {
    const auto low = hn::TableLookupBytes(LoadBytes(d, table + (plane * kTableEntries)), entries);
    const auto high =
        hn::TableLookupBytes(LoadBytes(d, table + ((plane + 1) * kTableEntries)), entries);
    pairs[plane] = hn::InterleaveLower(d, low, high);
    pairs[plane + 1] = hn::InterleaveUpper(d, low, high);
  }
  for (int64_t half = 0; half < 2; ++half) {
    if constexpr (kWidth == 2) {
      StoreBytes(pairs[half], d, out + (16 * half));
    } else {
      const hn::Full128<uint16_t> d16;
      const auto low = hn::BitCast(d16, pairs[half]);
      const auto high = hn::BitCast(d16, pairs[half + 2]);
      StoreBytes(hn::InterleaveLower(d16, low, high), d16, out + (32 * half));
      StoreBytes(hn::InterleaveUpper(d16, low, high), d16, out + (32 * half) + 16);
    }
  }
}

template <int64_t kWidth>
void LookupGroups(const std::byte* codes, int64_t groups, const std::byte* tables,
                  const std::byte* table_ids, std::byte* out) {
  const Bytes16 d;
  for (int64_t g = 0; g < groups; ++g, out += kNibbleGroup * kWidth) {
    const std::byte* table = tables + (std::to_integer<int>(table_ids[g]) * kWidth * kTableEntries);
    const auto packed = LoadBytes(d, codes + (g * kNibbleGroup / 2));
    const auto even = hn::And(packed, hn::Set(d, 15));
    const auto odd = hn::ShiftRight<4>(packed);
    LookupLanes<kWidth>(hn::InterleaveLower(d, even, odd), table, out);
    LookupLanes<kWidth>(hn::InterleaveUpper(d, even, odd), table, out + (16 * kWidth));
  }
}

void LookupNibbles(const std::byte* codes, int64_t count, const std::byte* tables,
                   const std::byte* table_ids, int64_t width, std::byte* out) {
  const int64_t groups = count / kNibbleGroup;
  (width == 2 ? LookupGroups<2> : LookupGroups<4>)(codes, groups, tables, table_ids, out);
  if (const int64_t done = groups * kNibbleGroup; done < count) {
    ScalarKernels().lookup_nibbles(codes + (done / 2), count - done, tables, table_ids + groups,
                                   width, out + (done * width));
  }
}

// A plane of kE2m1Bits.
template <int kShift>
HWY_INLINE TableVec E2m1Plane() {
  alignas(16) static constexpr auto kPlane = [] {
    std::array<uint8_t, kTableEntries> plane{};
    for (size_t i = 0; i < plane.size(); ++i) plane[i] = kE2m1Bits[i] >> kShift;
    return plane;
  }();
  return hn::LoadDup128(TableBytes(), kPlane.data());
}

void ExpandE2m1(const std::byte* pairs, const std::byte* exponents, int64_t count, Rows out,
                bool non_temporal) {
  const TableBytes d;
  const hn::Repartition<uint16_t, TableBytes> d16;
  const TableVec low_plane = E2m1Plane<0>();
  const TableVec high_plane = E2m1Plane<8>();
  const TableVec zero = hn::Zero(d);
  const int64_t whole = count - (count % kTableLanes);
  // One row at a time, since streaming is fastest in runs.
  for (int row = 0; row < 2; ++row) {
    std::byte* const to = out.data + (row * out.stride);
    const bool streams = non_temporal && reinterpret_cast<uintptr_t>(to) % kCacheLine == 0;
    for (int64_t i = 0; i < whole; i += kTableLanes) {
      const TableVec pair = LoadForInterleaving(pairs + i);
      const TableVec code = row == 0 ? hn::And(pair, hn::Set(d, 15)) : hn::ShiftRight<4>(pair);
      const TableVec exponent =
          hn::IfThenZeroElse(hn::Eq(hn::And(code, hn::Set(d, 7)), zero),
                             hn::Sub(LoadForInterleaving(exponents + i), hn::Set(d, 1)));
      const TableVec low = hn::TableLookupBytes(low_plane, code);
      const TableVec high = hn::TableLookupBytes(high_plane, code);
      PutBytes(hn::Add(hn::BitCast(d16, hn::InterleaveLower(d, low, high)),
                       hn::ShiftLeft<7>(hn::BitCast(d16, hn::InterleaveLower(d, exponent, zero)))),
               d16, to + (2 * i), streams);
      PutBytes(hn::Add(hn::BitCast(d16, hn::InterleaveUpper(d, low, high)),
                       hn::ShiftLeft<7>(hn::BitCast(d16, hn::InterleaveUpper(d, exponent, zero)))),
               d16, to + (2 * i) + kTableLanes, streams);
    }
  }
  if (whole == count) return;
  ScalarKernels().expand_e2m1(pairs + whole, exponents + whole, count - whole,
                              {out.data + (2 * whole), out.stride}, false);
}
