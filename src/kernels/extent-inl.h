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

Extent ExtentOf(DType from, const std::byte* in, int64_t count, float scale) {
  if (from == DType::kBF16) return ExtentFrom<DType::kBF16>(in, count, scale);
  if (from == DType::kF16) return ExtentFrom<DType::kF16>(in, count, scale);
  return ExtentFrom<DType::kF32>(in, count, scale);
}
