#include "kernels/strided.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/dims.h"
#include "kernels/kernels.h"

namespace tensorhaul::kernels {
namespace {

// Transposes into a small buffer first, so that `out` is written in runs of whole cache lines.
void TransposeInPanels(ConstRows in, Rows out, int64_t rows, int64_t columns, int64_t width,
                       bool non_temporal) {
  constexpr int64_t kReadBytes = 64;
  constexpr int64_t kWrittenBytes = 256;
  alignas(64) std::array<std::byte, kReadBytes * kWrittenBytes> panel;
  const Kernels& kernels = BestKernels();
  for (int64_t c = 0; c < columns; c += kReadBytes / width) {
    for (int64_t r = 0; r < rows; r += kWrittenBytes / width) {
      const int64_t panel_rows = std::min(kWrittenBytes / width, rows - r);
      const int64_t panel_columns = std::min(kReadBytes / width, columns - c);
      kernels.transpose({in.data + (r * in.stride) + (c * width), in.stride},
                        {panel.data(), kWrittenBytes}, panel_rows, panel_columns, width);
      kernels.copy_rows({panel.data(), kWrittenBytes},
                        {out.data + (c * out.stride) + (r * width), out.stride}, panel_columns,
                        panel_rows * width, non_temporal);
    }
  }
}

template <int64_t kWidth>
void GatherAs(ConstRows in, Rows out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(out.data + (i * out.stride), in.data + (i * in.stride), kWidth);
  }
}

void Gather(ConstRows in, Rows out, int64_t count, int64_t width) {
  if (width == 1) {
    GatherAs<1>(in, out, count);
  } else if (width == 2) {
    GatherAs<2>(in, out, count);
  } else if (width == 4) {
    GatherAs<4>(in, out, count);
  } else {
    BestKernels().copy_rows(in, out, count, width, false);
  }
}

}  // namespace

void CopyStrided(const Dims& shape, int64_t width, const std::byte* in, const Dims& in_strides,
                 std::byte* out, const Dims& out_strides, bool non_temporal) {
  const size_t last = shape.size() - 1;
  // The dimension that a transpose would make contiguous, or `last` if none is called for.
  size_t across = last;
  for (size_t d = 0; d < last && in_strides[last] == 1 && out_strides[last] != 1; ++d) {
    if (out_strides[d] == 1 && shape[d] > 1) across = d;
  }
  Dims outer = shape;
  outer[last] = outer[across] = 1;
  Dims index(shape.size(), 0);
  do {
    const std::byte* const from = in + (Dot(index, in_strides) * width);
    std::byte* const to = out + (Dot(index, out_strides) * width);
    if (across != last) {
      TransposeInPanels({from, in_strides[across] * width}, {to, out_strides[last] * width},
                        shape[across], shape[last], width, non_temporal);
    } else if (in_strides[last] == 1 && out_strides[last] == 1) {
      BestKernels().copy_rows({from, 0}, {to, 0}, 1, shape[last] * width, non_temporal);
    } else {
      Gather({from, in_strides[last] * width}, {to, out_strides[last] * width}, shape[last], width);
    }
  } while (Advance(index, outer));
}

}  // namespace tensorhaul::kernels
