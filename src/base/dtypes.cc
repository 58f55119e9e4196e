#include "base/dtypes.h"

#include <algorithm>
#include <array>

#include "base/dims.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul {
namespace {

struct DTypeRow {
  std::string_view name;
  int64_t bits;
  std::array<std::string_view, 3> spellings;
};

// In the order of the enum.
constexpr auto kDTypes = std::to_array<DTypeRow>({
    {"bool", 8, {}},
    {"uint8", 8, {"u8"}},
    {"int8", 8, {"i8"}},
    {"uint16", 16, {"u16"}},
    {"int16", 16, {"i16", "short"}},
    {"uint32", 32, {"u32"}},
    {"int32", 32, {"i32", "int"}},
    {"uint64", 64, {"u64"}},
    {"int64", 64, {"i64", "long"}},
    {"float16", 16, {"f16", "fp16", "half"}},
    {"bfloat16", 16, {"bf16"}},
    {"float32", 32, {"f32", "fp32", "float"}},
    {"float64", 64, {"f64", "fp64", "double"}},
    {"float8_e4m3fn", 8, {"f8_e4m3", "fp8_e4m3", "e4m3"}},
    {"float8_e5m2", 8, {"f8_e5m2", "fp8_e5m2", "e5m2"}},
    {"float8_e4m3fnuz", 8, {"f8_e4m3fnuz"}},
    {"float8_e5m2fnuz", 8, {"f8_e5m2fnuz"}},
    {"float8_e8m0fnu", 8, {"f8_e8m0", "e8m0"}},
    {"complex32", 32, {"c32"}},
    {"complex64", 64, {"c64"}},
    {"complex128", 128, {"c128"}},
    {"float4_e2m1fn_x2", 8, {}},
    {"float4_e2m1fn", 4, {}},
    {"float6_e2m3fn", 6, {}},
    {"float6_e3m2fn", 6, {}},
});
static_assert(kDTypes.size() == static_cast<size_t>(DType::kF6E3M2) + 1);

}  // namespace

std::string_view DTypeName(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

int64_t ElementBits(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).bits; }

int64_t ElementSize(DType dtype) { return CeilDiv(ElementBits(dtype), 8); }

bool IsFloating(DType dtype) { return dtype >= DType::kF16 && dtype <= DType::kF8E8M0; }

std::optional<DType> DTypeFromName(std::string_view name) {
  const auto* row = std::ranges::find(kDTypes, name, &DTypeRow::name);
  if (row == kDTypes.end()) return std::nullopt;
  return static_cast<DType>(row - kDTypes.begin());
}

DType ParseDType(std::string_view name) {
  if (const auto exact = DTypeFromName(name)) return *exact;
  std::string word = Lowercase(name);
  if (word.starts_with("torch.")) word.erase(0, 6);
  for (size_t i = 0; i < kDTypes.size() && !word.empty(); ++i) {
    if (word == kDTypes[i].name || std::ranges::count(kDTypes[i].spellings, word) > 0) {
      return static_cast<DType>(i);
    }
  }
  Fail(ErrorKind::kInvalidArgument, "", "{} is not a dtype; try bf16, f16 or f32", Quoted(name));
}

}  // namespace tensorhaul
