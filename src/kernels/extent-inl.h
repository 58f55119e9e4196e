// The range and the size of floats. Part of simd.cc, which includes it once for each target.

template <DType kType>
HWY_INLINE FloatVec LoadFloats(const std::byte* in) {
  if constexpr (kType == DType::kF32) {
    return LoadBytes(Floats(), in);
  } else {
    return LoadAsFloats<kType>(in);
  }
}

template <DType kType>
Extent ExtentFrom(const std::byte* in, int64_t count, float scale) {
  constexpr int64_t kWidth = kType == DType::kF32 ? 4 : 2;
  constexpr int64_t kStep = 2 * kFloatLanes;
  const int64_t whole = count - (count % kStep);
  const Extent rest = ScalarKernels().extent(kType, in + (whole * kWidth), count - whole, scale);
  const FloatVec factor = hn::Set(Floats(), scale);
  const FloatVec zero = hn::Zero(Floats());
  FloatVec min = hn::Set(Floats(), rest.min);
  FloatVec max = hn::Set(Floats(), rest.max);
  FloatVec squares = zero;
  IntVec zeros = Splat(0);
  for (int64_t i = 0; i < whole; i += kStep) {
    const FloatVec first = LoadFloats<kType>(in + (i * kWidth));
    const FloatVec second = LoadFloats<kType>(in + ((i + kFloatLanes) * kWidth));
    min = hn::Min(min, hn::Min(first, second));
    max = hn::Max(max, hn::Max(first, second));
    const FloatVec x = hn::Mul(first, factor);
    const FloatVec y = hn::Mul(second, factor);
    squares = hn::Add(squares, hn::MulAdd(x, x, hn::Mul(y, y)));
    zeros = hn::Sub(zeros, hn::BitCast(Ints(), hn::VecFromMask(Floats(), hn::Eq(first, zero))));
    zeros = hn::Sub(zeros, hn::BitCast(Ints(), hn::VecFromMask(Floats(), hn::Eq(second, zero))));
  }
  return {hn::GetLane(hn::MinOfLanes(Floats(), min)), hn::GetLane(hn::MaxOfLanes(Floats(), max)),
          hn::GetLane(hn::SumOfLanes(Floats(), squares)) + rest.squares,
          hn::GetLane(hn::SumOfLanes(Ints(), zeros)) + rest.zeros};
}

// This finds the range and the zeros on the codes, which takes half the instructions. A code with
// the sign bit is negative as a signed number, and above all others as an unsigned one.
Extent ExtentOfBf16(const std::byte* in, int64_t count, float scale) {
  const hn::Repartition<uint16_t, Floats> codes;
  const hn::Repartition<int16_t, Floats> signed_codes;
  constexpr int64_t kStep = 2 * kFloatLanes;
  const int64_t whole = count - (count % kStep);
  Extent extent = ScalarKernels().extent(DType::kBF16, in + (whole * 2), count - whole, scale);
  if (whole == 0) return extent;
  const FloatVec factor = hn::Set(Floats(), scale);
  auto least = LoadBytes(codes, in);
  auto most = least;
  auto most_signed = hn::BitCast(signed_codes, least);
  auto zeros = hn::Zero(codes);
  FloatVec even_squares = hn::Zero(Floats());
  FloatVec odd_squares = hn::Zero(Floats());
  for (int64_t i = 0; i < whole; i += kStep) {
    const auto pairs = LoadBytes(codes, in + (i * 2));
    least = hn::Min(least, pairs);
    most = hn::Max(most, pairs);
    most_signed = hn::Max(most_signed, hn::BitCast(signed_codes, pairs));
    zeros = hn::Sub(zeros, hn::VecFromMask(codes, hn::Eq(hn::Add(pairs, pairs), hn::Zero(codes))));
    const IntVec words = hn::BitCast(Ints(), pairs);
    const FloatVec even = hn::Mul(hn::BitCast(Floats(), hn::ShiftLeft<16>(words)), factor);
    const FloatVec odd = hn::Mul(hn::BitCast(Floats(), hn::And(words, Splat(~0xFFFF))), factor);
    even_squares = hn::MulAdd(even, even, even_squares);
    odd_squares = hn::MulAdd(odd, odd, odd_squares);
  }
  // Whatever the signs, both ends of the range are among these three.
  for (const uint32_t code :
       {hn::GetLane(hn::MinOfLanes(codes, least)), hn::GetLane(hn::MaxOfLanes(codes, most)),
        static_cast<uint16_t>(hn::GetLane(hn::MaxOfLanes(signed_codes, most_signed)))}) {
    const auto value = std::bit_cast<float>(code << 16U);
    extent.min = std::min(extent.min, value);
    extent.max = std::max(extent.max, value);
  }
  const IntVec counts = hn::BitCast(Ints(), zeros);
  extent.zeros += hn::GetLane(
      hn::SumOfLanes(Ints(), hn::Add(hn::And(counts, Splat(0xFFFF)), hn::ShiftRight<16>(counts))));
  extent.squares += hn::GetLane(hn::SumOfLanes(Floats(), hn::Add(even_squares, odd_squares)));
  return extent;
}

Extent ExtentOf(DType from, const std::byte* in, int64_t count, float scale) {
  if (from == DType::kBF16) return ExtentOfBf16(in, count, scale);
  if (from == DType::kF16) return ExtentFrom<DType::kF16>(in, count, scale);
  return ExtentFrom<DType::kF32>(in, count, scale);
}
