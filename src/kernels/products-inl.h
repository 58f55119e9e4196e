// Products of thin matrices. Part of simd.cc, which includes it once for each target.

// A block whose sums stay in registers. `values` and the factors point at its first row and column.
template <int kRows, int kVectors, typename D>
HWY_INLINE void AddProductBlock(D d, float* values, int64_t columns, const Product& product) {
  constexpr int64_t kLanes = hn::MaxLanes(D());
  hn::Vec<D> sums[kRows][kVectors];
  for (auto& row : sums) {
    for (auto& sum : row) sum = hn::Zero(d);
  }
  for (int64_t k = 0; k < product.rank; ++k) {
    for (int r = 0; r < kRows; ++r) {
      const auto left = hn::Set(d, product.left[(r * product.rank) + k]);
      for (int v = 0; v < kVectors; ++v) {
        const auto right = hn::LoadU(d, product.right + (k * columns) + (v * kLanes));
        sums[r][v] = hn::Add(sums[r][v], hn::Mul(left, right));
      }
    }
  }
  const auto scale = hn::Set(d, product.scale);
  const auto nan = hn::Set(d, std::bit_cast<float>(kF32Nan));
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      float* const at = values + (r * columns) + (v * kLanes);
      const auto value = hn::Add(hn::LoadU(d, at), hn::Mul(sums[r][v], scale));
      hn::StoreU(hn::IfThenElse(hn::Eq(value, value), value, nan), d, at);
    }
  }
}

template <int kRows>
void AddProductRows(float* values, int64_t columns, const Product& product) {
  const auto from = [&](int64_t column) {
    return Product{product.left, product.right + column, product.rank, product.scale};
  };
  int64_t i = 0;
  for (; i + (2 * kFloatLanes) <= columns; i += 2 * kFloatLanes) {
    AddProductBlock<kRows, 2>(Floats(), values + i, columns, from(i));
  }
  for (; i < columns; ++i) {
    AddProductBlock<kRows, 1>(hn::CappedTag<float, 1>(), values + i, columns, from(i));
  }
}

void AddProduct(float* values, int64_t rows, int64_t columns, const Product& product) {
  constexpr int kBlockRows = 4;
  Product rest = product;
  for (int64_t row = 0; row < rows;) {
    const int64_t count = rows - row >= kBlockRows ? kBlockRows : 1;
    (count > 1 ? AddProductRows<kBlockRows> : AddProductRows<1>)(values + (row * columns), columns,
                                                                 rest);
    rest.left += count * product.rank;
    row += count;
  }
}
