// Unpacking, dequantizing and quantizing. Part of simd.cc, which includes it once for each
// target.

// The bytes of eight fields of up to 4 bits fit in one lane, and each lane shifts out its own.
int64_t UnpackNarrow(const std::byte* in, int64_t count, FieldFormat format, float* out) {
  const hn::CappedTag<float, 8> floats;
  const hn::RebindToSigned<decltype(floats)> ints;
  const hn::RebindToUnsigned<decltype(floats)> words;
  constexpr int kLanes = hn::MaxLanes(floats);
  uint32_t shifts[8];
  for (int i = 0; i < 8; ++i) shifts[i] = format.Position(i) * format.bits;
  const auto mask = hn::Set(words, (1U << format.bits) - 1);
  const auto offset = hn::Set(ints, format.offset);
  const int64_t last = count - std::max(8, (31 / format.bits) + 1);
  int64_t i = 0;
  for (; i <= last; i += 8, in += format.bits) {
    uint32_t word;
    std::memcpy(&word, in, sizeof(word));
    for (int lane = 0; lane < 8; lane += kLanes) {
      const auto fields =
          hn::And(hn::Shr(hn::Set(words, word), hn::LoadU(words, shifts + lane)), mask);
      hn::StoreU(hn::ConvertTo(floats, hn::Sub(hn::BitCast(ints, fields), offset)), floats,
                 out + i + lane);
    }
  }
  return i;
}

int64_t UnpackBytes(const std::byte* in, int64_t count, FieldFormat format, float* out) {
  const IntVec flip = Splat(format.is_signed ? 0x80 : 0);
  const IntVec offset = hn::Add(Splat(format.offset), flip);
  int64_t i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes) {
    const IntVec fields = hn::PromoteTo(Ints(), LoadBytes(hn::Rebind<uint8_t, Floats>(), in + i));
    hn::StoreU(hn::ConvertTo(Floats(), hn::Sub(hn::Xor(fields, flip), offset)), Floats(), out + i);
  }
  return i;
}

void UnpackRow(const std::byte* in, int64_t count, FieldFormat format, float* out) {
  int64_t done = 0;
  if (format.bits == 8) done = UnpackBytes(in, count, format, out);
  if (format.bits <= 4) done = UnpackNarrow(in, count, format, out);
  if (done == count) return;
  ScalarKernels().unpack_row(in + (done * format.bits / 8), count - done, format, out + done);
}

void UnpackAcross(ConstRows words, int shift, int64_t count, FieldFormat format, float* out) {
  const hn::RebindToUnsigned<Floats> d;
  const auto mask = hn::Set(d, (1U << format.bits) - 1);
  const IntVec offset = Splat(format.offset);
  const bool straddles = shift + format.bits > 32;
  int64_t i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes) {
    auto fields = hn::ShiftRightSame(LoadBytes(d, words.data + (4 * i)), shift);
    if (straddles) {
      const auto next = LoadBytes(d, words.data + words.stride + (4 * i));
      fields = hn::Or(fields, hn::ShiftLeftSame(next, 32 - shift));
    }
    const IntVec values = hn::Sub(hn::BitCast(Ints(), hn::And(fields, mask)), offset);
    hn::StoreU(hn::ConvertTo(Floats(), values), Floats(), out + i);
  }
  if (i == count) return;
  ScalarKernels().unpack_across({words.data + (4 * i), words.stride}, shift, count - i, format,
                                out + i);
}

// No wider than 256 bits, so that two vectors are not more than the smallest common group.
using Eight = hn::CappedTag<float, 8>;
using EightVec = hn::Vec<Eight>;
inline constexpr int64_t kHalfStep = hn::MaxLanes(Eight());
inline constexpr int64_t kStep = 2 * kHalfStep;

HWY_INLINE EightVec ValueOf(const float* codes, EightVec zero, EightVec scale, EightVec factor) {
  const EightVec value = hn::Mul(hn::Mul(hn::Sub(hn::LoadU(Eight(), codes), zero), scale), factor);
  const EightVec nan = hn::Set(Eight(), std::bit_cast<float>(kF32Nan));
  return hn::IfThenElse(hn::Eq(value, value), value, nan);
}

// The upper half of each lane is the result. The one NaN stays as it is.
HWY_INLINE hn::Vec<hn::Repartition<uint16_t, Eight>> RoundToBf16(EightVec value) {
  const hn::RebindToUnsigned<Eight> d;
  const auto bits = hn::BitCast(d, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  return hn::BitCast(hn::Repartition<uint16_t, Eight>(),
                     hn::Add(hn::Add(bits, hn::Set(d, 0x7FFF)), odd));
}

template <typename D>
HWY_INLINE void PutBytes(hn::Vec<D> v, D d, std::byte* out, bool non_temporal) {
  if (non_temporal) {
    StreamBytes(v, d, out);
  } else {
    StoreBytes(v, d, out);
  }
}

template <DType kType>
HWY_INLINE void PutStep(EightVec first, EightVec second, std::byte* out, bool non_temporal) {
  const hn::Repartition<uint16_t, Eight> d16;
  if constexpr (kType == DType::kF32) {
    PutBytes(first, Eight(), out, non_temporal);
    PutBytes(second, Eight(), out + (4 * kHalfStep), non_temporal);
  } else if constexpr (kType == DType::kBF16) {
    PutBytes(hn::ConcatOdd(d16, RoundToBf16(second), RoundToBf16(first)), d16, out, non_temporal);
  } else {
#if TENSORHAUL_HAS_AVX2
    const hn::Rebind<hwy::float16_t, Eight> halves;
    PutBytes(hn::DemoteTo(halves, first), halves, out, non_temporal);
    PutBytes(hn::DemoteTo(halves, second), halves, out + (2 * kHalfStep), non_temporal);
#else
    StoreFloatsAs<kType>(first, out);
    StoreFloatsAs<kType>(second, out + (2 * kHalfStep));
#endif
  }
}

template <DType kType>
void DequantizeAs(const float* codes, int64_t count, Scaling scaling, std::byte* out,
                  bool non_temporal) {
  constexpr int64_t kWidth = kType == DType::kF32 ? 4 : 2;
  const Eight d;
  const EightVec factor = hn::Set(d, scaling.factor);
  const auto streams_at = [&](int64_t i) {
    return non_temporal && reinterpret_cast<uintptr_t>(out + (i * kWidth)) % sizeof(EightVec) == 0;
  };
  int64_t i = 0;
  if (scaling.groups.first == 1 && scaling.groups.size == 1) {
    const bool streams = streams_at(0);
    for (; i + kStep <= count; i += kStep) {
      EightVec values[2];
      for (int64_t half = 0; half < 2; ++half) {
        const int64_t at = i + (half * kHalfStep);
        const EightVec zero =
            scaling.zeros != nullptr ? hn::LoadU(d, scaling.zeros + at) : hn::Zero(d);
        values[half] = ValueOf(codes + at, zero, hn::LoadU(d, scaling.scales + at), factor);
      }
      PutStep<kType>(values[0], values[1], out + (i * kWidth), streams);
    }
  }
  for (int64_t group = i, size = scaling.groups.first; i < count;
       ++group, size = scaling.groups.size) {
    const int64_t end = i + std::min(size, count - i);
    const EightVec zero = hn::Set(d, scaling.zeros != nullptr ? scaling.zeros[group] : 0);
    const EightVec scale = hn::Set(d, scaling.scales[group]);
    const bool streams = streams_at(i);
    for (; i + kStep <= end; i += kStep) {
      PutStep<kType>(ValueOf(codes + i, zero, scale, factor),
                     ValueOf(codes + i + kHalfStep, zero, scale, factor), out + (i * kWidth),
                     streams);
    }
    if (i == end) continue;
    float rest[kStep] = {};
    std::byte values[kStep * kWidth];
    std::memcpy(rest, codes + i, (end - i) * sizeof(float));
    PutStep<kType>(ValueOf(rest, zero, scale, factor),
                   ValueOf(rest + kHalfStep, zero, scale, factor), values, false);
    std::memcpy(out + (i * kWidth), values, (end - i) * kWidth);
    i = end;
  }
}

void Dequantize(const float* codes, int64_t count, const Scaling& scaling, DType to, std::byte* out,
                bool non_temporal) {
  if (to == DType::kBF16) {
    DequantizeAs<DType::kBF16>(codes, count, scaling, out, non_temporal);
  } else if (to == DType::kF16) {
    DequantizeAs<DType::kF16>(codes, count, scaling, out, non_temporal);
  } else {
    DequantizeAs<DType::kF32>(codes, count, scaling, out, non_temporal);
  }
}

void SplitPlanes(const std::byte* values, int64_t tables, std::byte* out) {
  const hn::Full128<uint8_t> d;
  const hn::Full128<uint64_t> d64;
  alignas(16) static constexpr uint8_t kEvenThenOdd[16] = {0, 2, 4, 6, 8, 10, 12, 14,
                                                           1, 3, 5, 7, 9, 11, 13, 15};
  const auto order = hn::Load(d, kEvenThenOdd);
  for (int64_t at = 0; at < tables * 2 * kTableEntries; at += 2 * kTableEntries) {
    const auto first = hn::BitCast(d64, hn::TableLookupBytes(LoadBytes(d, values + at), order));
    const auto second =
        hn::BitCast(d64, hn::TableLookupBytes(LoadBytes(d, values + at + 16), order));
    StoreBytes(hn::InterleaveLower(d64, first, second), d64, out + at);
    StoreBytes(hn::InterleaveUpper(d64, first, second), d64, out + at + 16);
  }
}

// As integers, NaN is above infinity, and no instruction treats it specially.
uint32_t LargestMagnitude(const float* values, int64_t count) {
  IntVec largest = Splat(0);
  int64_t i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes) {
    const IntVec bits = hn::BitCast(Ints(), hn::LoadU(Floats(), values + i));
    largest = hn::Max(largest, hn::And(bits, Splat(0x7FFFFFFF)));
  }
  const auto whole = static_cast<uint32_t>(hn::GetLane(hn::MaxOfLanes(Ints(), largest)));
  if (i == count) return whole;
  return std::max(whole, ScalarKernels().largest_magnitude(values + i, count - i));
}

Squares QuantizeE4m3(const float* values, int64_t count, float multiplier, std::byte* codes) {
  const hn::Rebind<uint8_t, Floats> bytes;
  const IntVec smallest_normal = Splat(121 << 23);
  FloatVec signal = hn::Zero(Floats());
  FloatVec noise = hn::Zero(Floats());
  int64_t i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes) {
    const FloatVec scaled = hn::Mul(hn::LoadU(Floats(), values + i), hn::Set(Floats(), multiplier));
    const FloatVec magnitude = hn::Min(hn::Abs(scaled), hn::Set(Floats(), kLargestE4m3));
    const IntVec power =
        hn::Max(hn::And(hn::BitCast(Ints(), magnitude), Splat(kF32Infinity)), smallest_normal);
    // Adding a number whose last place is the step between codes makes the CPU do the rounding.
    const IntVec anchor = hn::Add(power, Splat(20 << 23));
    const FloatVec anchored = hn::Add(magnitude, hn::BitCast(Floats(), anchor));
    const IntVec code = hn::Add(hn::Sub(hn::BitCast(Ints(), anchored), anchor),
                                hn::ShiftRight<20>(hn::Sub(power, smallest_normal)));
    const IntVec sign = hn::And(hn::ShiftRight<24>(hn::BitCast(Ints(), scaled)), Splat(0x80));
    StoreBytes(hn::DemoteTo(bytes, hn::Or(code, sign)), bytes, codes + i);
    const FloatVec error = hn::Sub(hn::Sub(anchored, hn::BitCast(Floats(), anchor)), magnitude);
    signal = hn::MulAdd(magnitude, magnitude, signal);
    noise = hn::MulAdd(error, error, noise);
  }
  Squares sums;
  if (i < count) sums = ScalarKernels().quantize_e4m3(values + i, count - i, multiplier, codes + i);
  sums.values += hn::GetLane(hn::SumOfLanes(Floats(), signal));
  sums.errors += hn::GetLane(hn::SumOfLanes(Floats(), noise));
  return sums;
}
