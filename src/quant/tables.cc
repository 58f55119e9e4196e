#include "quant/tables.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <memory>
#include <tuple>

#include "kernels/cast.h"
#include "kernels/kernels.h"

namespace tensorhaul::quant {
namespace {

using kernels::kTableEntries;
using Scales = Encoding::Scales;
using Entries = CodeTable;

constexpr std::array<float, 256> Exponents(float last) {
  std::array<float, 256> values{0x1p-127F};
  for (size_t i = 1; i < 255; ++i) values[i] = values[i - 1] * 2;
  values[255] = last;
  return values;
}

// Scales `entries`, rounds them to `dtype` and stores them as byte planes.
void MakeTable(Entries entries, float scale, DType dtype, std::byte* table) {
  const kernels::Kernels& kernels = kernels::BestKernels();
  const int64_t width = ElementSize(dtype);
  std::array<std::byte, sizeof(Entries)> rounded;
  kernels.scale(entries.data(), kTableEntries, &scale, {kTableEntries, kTableEntries});
  std::ignore = kernels::Cast(DType::kF32, reinterpret_cast<const std::byte*>(entries.data()),
                              dtype, rounded.data(), kTableEntries);
  for (int64_t plane = 0; plane < width; ++plane) {
    for (int64_t i = 0; i < kTableEntries; ++i) *table++ = rounded[(i * width) + plane];
  }
}

std::unique_ptr<std::byte[]> MakeE2m1Tables(Scales kind, DType dtype) {
  const int64_t table_bytes = kTableEntries * ElementSize(dtype);
  auto tables = std::make_unique<std::byte[]>(256 * table_bytes);
  for (int64_t byte = 0; byte < 256; ++byte) {
    Entries entries = kE2m1;
    float scale = ExponentValues(kind)[byte];
    if (kind == Scales::kExponent && byte == 255) {
      // 2^128 is no float.
      entries = kDoubledE2m1;
      scale = 0x1p127F;
    }
    MakeTable(entries, scale, dtype, &tables[byte * table_bytes]);
  }
  return tables;
}

}  // namespace

const std::array<float, 256>& ExponentValues(Scales kind) {
  static constexpr auto kWithNan = Exponents(std::numeric_limits<float>::quiet_NaN());
  static constexpr auto kWithInfinity = Exponents(std::numeric_limits<float>::infinity());
  return kind == Scales::kExponentOrNan ? kWithNan : kWithInfinity;
}

void WidenExponents(const Encoding& weight, std::span<const std::byte> exponents, uint16_t* out) {
  std::array<float, 256> scales = ExponentValues(weight.scale_kind);
  if (weight.codes.table != nullptr) {
    for (float& scale : scales) scale /= 2;
    if (weight.scale_kind == Scales::kExponent) scales.back() = 0x1p127F;
  }
  std::array<uint16_t, scales.size()> narrow;
  kernels::BestKernels().narrow(DType::kBF16, scales.data(),
                                reinterpret_cast<std::byte*>(narrow.data()), scales.size());
  std::ranges::transform(exponents, out,
                         [&](std::byte byte) { return narrow[std::to_integer<size_t>(byte)]; });
}

const std::byte* E2m1Tables(Scales kind, DType dtype) {
  // Made on first use and kept. There is no lock that a fork could leave held.
  static std::array<std::array<std::atomic<const std::byte*>, 3>, 4> made{};
  auto& slot = made.at(static_cast<size_t>(kind))
                   .at(static_cast<size_t>(dtype) - static_cast<size_t>(DType::kF16));
  const std::byte* tables = slot;
  if (tables != nullptr) return tables;
  auto fresh = MakeE2m1Tables(kind, dtype);
  return slot.compare_exchange_strong(tables, fresh.get()) ? fresh.release() : tables;
}

FloatPlanes MakeFloatPlanes(const CodeTable& values) {
  FloatPlanes planes;
  MakeTable(values, 1, DType::kF32, planes.data());
  return planes;
}

void MakeE4m3Tables(std::span<const float> scales, std::vector<std::byte>& tables) {
  // Within this range no product is subnormal or infinite.
  const auto moderate = [](float s) { return std::abs(s) >= 0x1p-100F && std::abs(s) <= 0x1p100F; };
  tables.resize(std::ranges::all_of(scales, moderate) ? scales.size() * 2 * kTableEntries : 0);
  constexpr int64_t kBatch = 32;
  static constexpr auto kSmallestCodes = [] {
    std::array<float, kBatch * kTableEntries> values{};
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(i % kTableEntries) * 0x1p-9F;
    }
    return values;
  }();
  std::array<uint16_t, kSmallestCodes.size()> results;
  auto* const bytes = reinterpret_cast<std::byte*>(results.data());
  for (int64_t i = 0; i < std::ssize(scales) && !tables.empty(); i += kBatch) {
    const int64_t count = std::min(kBatch, std::ssize(scales) - i);
    kernels::BestKernels().dequantize(kSmallestCodes.data(), count * kTableEntries,
                                      {&scales[i], nullptr, {kTableEntries, kTableEntries}},
                                      DType::kBF16, bytes, false);
    for (int64_t table = 0; table < count; ++table) {
      for (int code = 0; code < kTableEntries; ++code) {
        results[(table * kTableEntries) + code] -= code * 16;
      }
    }
    kernels::BestKernels().split_planes(bytes, count, &tables[i * 2 * kTableEntries]);
  }
}

}  // namespace tensorhaul::quant
