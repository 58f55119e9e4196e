#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <random>

#include "kernels/kernels.h"
#include "support/targets.h"

namespace tensorhaul::kernels {
namespace {

// Inputs are no larger than they must be, so that a sanitizer sees any read beyond them.
std::vector<std::byte> RandomInput(size_t size) {
  std::mt19937 random(size);
  std::vector<std::byte> bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

std::vector<float> RandomNumbers(size_t count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) {
    value = std::bit_cast<float>(static_cast<uint32_t>((random() & 0x8FFFFFFF) + 0x38000000));
  }
  return values;
}

const std::vector<const Kernels*>& Targets() {
  static const auto targets = testing::RunnableKernels();
  return targets;
}

// Compares `count` outputs, and those around them, with the scalar twin's.
template <typename T, typename Run>
void ExpectTwinValues(int64_t count, const Run& run) {
  const auto output = [&](const Kernels& kernels) {
    std::vector<T> buffer(count + 66, T{7});
    run(kernels, &buffer[1]);
    return buffer;
  };
  const std::vector<T> expected = output(ScalarKernels());
  for (const Kernels* kernels : Targets()) {
    ASSERT_EQ(std::memcmp(output(*kernels).data(), expected.data(), expected.size() * sizeof(T)), 0)
        << kernels->name << " with " << count;
  }
}

TEST(FieldKernels, UnpackRow) {
  std::vector<FieldFormat> formats = {{.is_signed = true}, {.bits = 4, .interleaved = true}};
  for (int bits = 1; bits <= 8; ++bits) formats.push_back({bits, 1 << (bits - 1)});
  for (const FieldFormat& format : formats) {
    for (int64_t count = 0; count <= 100; ++count) {
      const int64_t fields = format.interleaved ? (count + 7) / 8 * 8 : count;
      const auto in = RandomInput(1 + (((fields * format.bits) + 7) / 8));
      ExpectTwinValues<float>(count, [&](const Kernels& k, float* out) {
        k.unpack_row(in.data() + 1, count, format, out);
      });
    }
  }
}

TEST(FieldKernels, UnpackAcross) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (int shift = 0; shift < 32; ++shift) {
      for (const int64_t count : {0, 1, 7, 16, 37}) {
        const auto in = RandomInput(1 + (4 * count * (shift + bits > 32 ? 2 : 1)));
        ExpectTwinValues<float>(count, [&](const Kernels& k, float* out) {
          k.unpack_across({in.data() + 1, 4 * count}, shift, count, {bits, 1}, out);
        });
      }
    }
  }
}

TEST(FieldKernels, Dequantize) {
  // Any bits, so that there are infinities, NaNs and subnormals among the results.
  std::vector<float> scales(101);
  std::memcpy(scales.data(), RandomInput(404).data(), 404);
  scales[1] = std::bit_cast<float>(0xFFFFFFFFU);
  const auto zeros = RandomNumbers(101);
  for (const DType to : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const Groups groups : {Groups{1, 1}, Groups{1, 16}, Groups{5, 7}, Groups{32, 32}}) {
      for (int64_t count = 0; count <= 100; ++count) {
        const auto codes = RandomNumbers(count);
        const Scaling scaling{count % 3 == 0 ? scales.data() : zeros.data(),
                              count % 2 == 0 ? &zeros[1] : nullptr, groups,
                              count % 5 == 0 ? 0.3F : 1};
        const int64_t bytes = count * ElementSize(to);
        for (const int64_t offset : {0, 1, 30}) {
          ExpectTwinValues<std::byte>(bytes, [&](const Kernels& k, std::byte* out) {
            alignas(64) std::array<std::byte, 512> line{};
            k.dequantize(codes.data(), count, scaling, to, &line[offset], true);
            k.fence();
            std::copy_n(&line[offset], bytes + 64, out);
          });
        }
      }
    }
  }
}

TEST(FieldKernels, SplitPlanes) {
  for (int64_t tables = 0; tables <= 5; ++tables) {
    const auto in = RandomInput(1 + (32 * tables));
    ExpectTwinValues<std::byte>(32 * tables, [&](const Kernels& k, std::byte* out) {
      k.split_planes(in.data() + 1, tables, out);
    });
  }
}

TEST(FieldKernels, LargestMagnitude) {
  for (int64_t count = 1; count <= 40; ++count) {
    for (const uint32_t bits : {0x80000000U, 0xFF800000U, 0xFFC00001U}) {
      auto values = RandomNumbers(count);
      values[count * 7 / 9] = std::bit_cast<float>(bits);
      ExpectTwinValues<uint32_t>(1, [&](const Kernels& k, uint32_t* out) {
        *out = k.largest_magnitude(values.data(), count);
      });
    }
  }
}

TEST(FieldKernels, AddProduct) {
  for (const int64_t rank : {1, 3, 16}) {
    for (int64_t columns = 1; columns <= 70; ++columns) {
      const int64_t rows = 1 + (columns % 9);
      const auto left = RandomNumbers(rows * rank);
      auto right = RandomNumbers(rank * columns);
      right[columns / 2] = std::bit_cast<float>(0xFFC00001U);
      ExpectTwinValues<float>(rows * columns, [&](const Kernels& k, float* out) {
        k.add_product(out, rows, columns, {left.data(), right.data(), rank, 0.3F});
      });
    }
  }
}

TEST(FieldKernels, QuantizeE4m3) {
  // Every finite bfloat16, which includes every tie, and the floats on either side of each.
  std::vector<float> values;
  for (uint32_t high = 0; high <= 0xFFFF; ++high) {
    if ((high & 0x7F80) == 0x7F80) continue;
    for (const uint32_t low : {0U, 1U, 0xFFFFU}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  for (const float multiplier : {1.0F, 0.37F, 1e30F}) {
    const int64_t count = std::ssize(values) - 3;
    ExpectTwinValues<std::byte>(count, [&](const Kernels& k, std::byte* out) {
      k.quantize_e4m3(values.data(), count, multiplier, out);
    });
  }
  const auto row = RandomNumbers(125);
  std::vector<std::byte> codes(row.size());
  const Squares expected = ScalarKernels().quantize_e4m3(row.data(), 125, 1, codes.data());
  for (const Kernels* kernels : Targets()) {
    const Squares sums = kernels->quantize_e4m3(row.data(), 125, 1, codes.data());
    EXPECT_NEAR(sums.values / expected.values, 1, 1e-5) << kernels->name;
    EXPECT_NEAR(sums.errors / expected.errors, 1, 1e-5) << kernels->name;
  }
}

}  // namespace
}  // namespace tensorhaul::kernels
