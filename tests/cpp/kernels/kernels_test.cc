#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "support/targets.h"

namespace tensorhaul::kernels {
namespace {

using Bytes = std::vector<std::byte>;

constexpr auto kSmallFloats =
    std::to_array({DType::kBF16, DType::kF16, DType::kF8E4M3, DType::kF8E5M2, DType::kF8E4M3Fnuz,
                   DType::kF8E5M2Fnuz, DType::kF8E8M0});

Bytes RandomBytes(size_t size) {
  std::mt19937 random(size);
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

std::vector<float> RandomFloats(size_t count) {
  std::vector<float> values(count);
  std::memcpy(values.data(), RandomBytes(4 * count).data(), 4 * count);
  return values;
}

// Runs a kernel on every target, writing `offset` bytes into a cache line, and compares all the
// bytes with the scalar twin's, the ones around the output included.
template <typename Run>
void ExpectTwins(int64_t size, int64_t offset, const Run& run) {
  static const auto targets = testing::RunnableKernels();
  const auto output = [&](const Kernels& kernels) {
    Bytes buffer(size + 256, std::byte{0xA5});
    std::byte* const line = &buffer[-reinterpret_cast<uintptr_t>(buffer.data()) % 64];
    run(kernels, line + 64 + offset);
    kernels.fence();
    return Bytes(line, line + size + 192);
  };
  const Bytes expected = output(ScalarKernels());
  for (const Kernels* kernels : targets) {
    const Bytes actual = output(*kernels);
    ASSERT_EQ(std::memcmp(actual.data(), expected.data(), expected.size()), 0)
        << kernels->name << " differs at byte "
        << std::ranges::mismatch(actual, expected).in1 - actual.begin() - 64 - offset << " of "
        << size;
  }
}

void ExpectWidening(DType type, const void* codes, int64_t count) {
  ExpectTwins(4 * count, 4, [&](const Kernels& k, std::byte* out) {
    k.widen(type, static_cast<const std::byte*>(codes), reinterpret_cast<float*>(out), count);
  });
}

void ExpectNarrowing(DType type, const float* values, int64_t count) {
  ExpectTwins(ElementSize(type) * count, 1, [&](const Kernels& k, std::byte* out) {
    EXPECT_EQ(k.narrow(type, values, out, count), ScalarKernels().largest_magnitude(values, count))
        << k.name;
  });
}

TEST(Kernels, SomeSimdTargetRuns) { EXPECT_FALSE(testing::RunnableKernels().empty()); }

TEST(Kernels, WidenEveryCode) {
  std::vector<uint16_t> codes(65536);
  std::iota(codes.begin(), codes.end(), 0);
  for (const DType type : kSmallFloats) {
    SCOPED_TRACE(DTypeName(type));
    ExpectWidening(type, codes.data(), 65536);
  }
}

TEST(Kernels, NarrowEveryCodeAndEveryTie) {
  std::vector<float> values;
  for (uint32_t high = 0; high < 65536; ++high) {
    for (const uint32_t low : {0x0000, 0x0001, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x4000, 0x7FFF,
                               0x8000, 0x8001, 0xF000, 0xFFFF}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  for (const DType type : kSmallFloats) {
    SCOPED_TRACE(DTypeName(type));
    ExpectNarrowing(type, values.data(), std::ssize(values));
  }
}

TEST(Kernels, ConvertEveryShortLengthAtOddAddresses) {
  const Bytes codes = RandomBytes(300);
  const std::vector<float> values = RandomFloats(150);
  for (const DType type : kSmallFloats) {
    for (int64_t count = 0; count <= 130; ++count) {
      ExpectWidening(type, &codes[1], count);
      ExpectNarrowing(type, &values[1], count);
    }
  }
}

constexpr auto kGroupings = std::to_array<Groups>({{1, 1}, {3, 7}, {32, 32}, {5, 128}, {128, 128}});

TEST(Kernels, ScaleGroups) {
  std::vector<float> values = RandomFloats(700);
  std::vector<float> scales = RandomFloats(701);
  values[0] = 0;
  scales[0] = std::numeric_limits<float>::infinity();
  for (const Groups groups : kGroupings) {
    for (const int64_t count : {0, 1, 7, 8, 9, 129, 700}) {
      ExpectTwins(4 * count, 4, [&](const Kernels& k, std::byte* out) {
        std::memcpy(out, values.data(), 4 * count);
        k.scale(reinterpret_cast<float*>(out), count, scales.data(), groups);
      });
    }
  }
}

TEST(Kernels, ExpandEveryE4m3Code) {
  Bytes codes(600);
  for (size_t i = 0; i < codes.size(); ++i)
    codes[i] = static_cast<std::byte>(i % 128 == 127 ? 0 : i);
  const Bytes tables = RandomBytes(600 * 2 * kTableEntries);
  for (const Groups groups : kGroupings) {
    for (int64_t count = 0; count < 600; count += count < 70 ? 1 : 53) {
      for (const int64_t offset : {0, 2, 32}) {
        ExpectTwins(2 * count, offset, [&](const Kernels& k, std::byte* out) {
          EXPECT_TRUE(k.expand_e4m3(&codes[1], count, tables.data(), groups, out, count % 2 == 0));
        });
      }
    }
  }
}

TEST(Kernels, ExpandReportsANanAnywhere) {
  const Bytes tables(4 * kTableEntries);
  Bytes out(200);
  for (const Kernels* kernels : testing::RunnableKernels()) {
    for (size_t at = 0; at < 100; ++at) {
      Bytes codes(100);
      codes[at] = std::byte(at % 2 == 0 ? 0x7F : 0xFF);
      EXPECT_FALSE(
          kernels->expand_e4m3(codes.data(), 100, tables.data(), {50, 50}, out.data(), false));
    }
  }
}

TEST(Kernels, LookUpEveryPairOfNibbles) {
  Bytes codes(257);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<std::byte>(i);
  const Bytes tables = RandomBytes(256 * 4 * kTableEntries);
  const Bytes ids = RandomBytes(16);
  for (const int64_t width : {2, 4}) {
    for (int64_t count = 0; count <= 512; count += count < 72 ? 1 : 40) {
      ExpectTwins(width * count, 1, [&](const Kernels& k, std::byte* out) {
        k.lookup_nibbles(&codes[1], count, tables.data(), ids.data(), width, out);
      });
    }
  }
}

TEST(Kernels, ExpandEveryPairOfE2m1Codes) {
  constexpr int64_t kCount = 256 + 7;
  constexpr int64_t kStride = 576;
  constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  Bytes pairs(kCount);
  for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = static_cast<std::byte>(i);
  for (int exponent = kLowestE2m1Exponent; exponent <= kHighestE2m1Exponent; ++exponent) {
    Bytes exponents(kCount, static_cast<std::byte>(exponent));
    std::array<uint16_t, 2 * kTableEntries> values{};
    ScalarKernels().expand_e2m1(pairs.data(), exponents.data(), kTableEntries,
                                {reinterpret_cast<std::byte*>(values.data()), 32}, false);
    for (int code = 0; code < kTableEntries; ++code) {
      const float value = std::ldexp(kMagnitudes[code & 7], exponent - 127) * (code < 8 ? 1 : -1);
      ASSERT_EQ(values[code], std::bit_cast<uint32_t>(value) >> 16) << code << " " << exponent;
    }
    for (size_t i = 0; i < exponents.size(); i += 3)
      exponents[i] = static_cast<std::byte>(2 + (i / 2));
    ExpectTwins(2 * kStride, exponent % 2 * 2, [&](const Kernels& k, std::byte* out) {
      k.expand_e2m1(pairs.data(), exponents.data(), kCount, {out, kStride}, exponent % 4 < 2);
    });
  }
}

TEST(Kernels, ExtentAtEveryLengthAndOddAddresses) {
  std::vector<float> values(257);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = i % 5 == 0 ? -0.0F : std::sin(static_cast<float>(i * i));
  for (const DType type : {DType::kBF16, DType::kF16, DType::kF32}) {
    Bytes in(1 + (4 * values.size()));
    std::memcpy(&in[1], values.data(), 4 * values.size());
    if (type != DType::kF32)
      ScalarKernels().narrow(type, values.data(), &in[1], std::ssize(values));
    for (const Kernels* kernels : testing::RunnableKernels()) {
      for (int64_t count = 0; count <= std::ssize(values); ++count) {
        const Extent expected = ScalarKernels().extent(type, &in[1], count, 4);
        const Extent actual = kernels->extent(type, &in[1], count, 4);
        ASSERT_EQ(std::tie(actual.min, actual.max, actual.zeros),
                  std::tie(expected.min, expected.max, expected.zeros))
            << kernels->name << " at " << count;
        ASSERT_NEAR(actual.squares, expected.squares, 1e-5 * expected.squares) << kernels->name;
      }
    }
  }
}

TEST(Kernels, ExtentOfBf16WithOneSign) {
  for (const Kernels* kernels : testing::RunnableKernels()) {
    for (const float sign : {1.0F, -1.0F}) {
      std::vector<float> values(64);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = sign * static_cast<float>(1 + (i * 7 % 64));
      Bytes in(2 * values.size());
      ScalarKernels().narrow(DType::kBF16, values.data(), in.data(), 64);
      const Extent extent = kernels->extent(DType::kBF16, in.data(), 64, 1);
      EXPECT_EQ(extent.min, std::ranges::min(values)) << kernels->name;
      EXPECT_EQ(extent.max, std::ranges::max(values)) << kernels->name;
    }
  }
}

TEST(Kernels, ExtentShowsANanAnywhere) {
  for (const Kernels* kernels : testing::RunnableKernels()) {
    for (size_t at = 0; at < 70; ++at) {
      std::vector<float> values(70, 1);
      values[at] = NAN;
      const auto* const in = reinterpret_cast<const std::byte*>(values.data());
      ASSERT_TRUE(std::isnan(kernels->extent(DType::kF32, in, 70, 1).squares)) << kernels->name;
    }
  }
}

TEST(Kernels, TransposeRaggedShapes) {
  const Bytes in = RandomBytes(40 * 41 * 16);
  for (const int64_t width : {1, 2, 4, 8, 16}) {
    for (const int64_t rows : {1, 7, 16, 35}) {
      for (const int64_t columns : {1, 8, 19, 32}) {
        ExpectTwins(columns * 37 * width, 1, [&](const Kernels& k, std::byte* out) {
          k.transpose({&in[1], 40 * width}, {out, 37 * width}, rows, columns, width);
        });
      }
    }
  }
}

TEST(Kernels, StreamRowsAtAnyAlignment) {
  const Bytes in = RandomBytes(1000);
  for (int64_t bytes = 0; bytes <= 257; ++bytes) {
    ExpectTwins(900, bytes % 64, [&](const Kernels& k, std::byte* out) {
      k.copy_rows({&in[3], 301}, {out, 290}, 3, bytes, true);
    });
  }
}

}  // namespace
}  // namespace tensorhaul::kernels
