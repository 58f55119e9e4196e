#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

constexpr auto kAlgorithms =
    std::to_array<std::string_view>({"", "mixed_precision", "fp8", "fp8_per_channel_per_token",
                                     "fp8_pb_wo", "mxfp8", "nvfp4", "w4a16_nvfp4"});

// Unlike E2M1 proper, it has no negative zero.
constexpr CodeTable kNvfp4 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};

// hf_quant_config.json keeps them one level down.
const Json& Settings(const Config& config) {
  return config.json["quantization"].is_object() ? config.json["quantization"] : config.json;
}

ScaleBlock Nvfp4Block(const Config& config) {
  const int64_t stated = Settings(config)["group_size"].AsInt().value_or(0);
  return {1, stated > 0 ? stated : 16};
}

// A model that was FP8 keeps that method when ModelOpt quantizes its experts again.
bool HasNvfp4Experts(const Config& config) {
  return config.Word("moe_quant_algo").ends_with("nvfp4");
}

// Sets the block, and returns the scheme's name.
std::string FitNvfp4(Encoding& weight, std::string_view prefix, const RecogniserInput& input) {
  const StoredPtr codes = weight.codes.tensor;
  const ScaleBlock block = input.Parsed<Nvfp4Block>();
  weight.shape = input.Unpacked(*codes, codes->shape.size() - 1, 2);
  weight.codes = Nibbles(codes, kNvfp4);
  weight.block = BlockFor(weight.shape, block);
  weight.global_scale = input.Require(*codes, prefix, "_scale_2");
  const StoredTensor& scales = *weight.scales;
  if (scales.dtype == DType::kU8 || (weight.shape.size() > 2 && scales.shape != weight.grid())) {
    FailUnsupported(input.FileOf(scales),
                    fmt::format("tensor {} holds {} NVFP4 scales", Quoted(scales.name),
                                scales.dtype == DType::kU8 ? "swizzled" : "transposed"));
  }
  input.Expect(scales, weight.grid(), DType::kF8E4M3);
  if (ElementCount(weight.global_scale->shape) != 1 || !IsScaleType(weight.global_scale->dtype)) {
    input.FailMisfit(*weight.global_scale, "one float");
  }
  return "nvfp4 " + BlockName(block);
}

std::string FitFp8(Encoding& weight, const RecogniserInput& input) {
  const StoredTensor& scales = *weight.scales;
  if (scales.dtype == DType::kU8) {
    weight.scale_kind = Encoding::Scales::kExponentOrInfinity;
    weight.block = BlockFor(weight.shape, kMxBlock);
    input.Expect(scales, weight.grid(), DType::kU8);
    return "mxfp8 " + BlockName(kMxBlock);
  }
  input.Expect(scales, scales.shape);
  weight.scales_rounded_to_output = true;
  if (ElementCount(scales.shape) == 1 && scales.shape.size() < 4) {
    weight.block = WholeBlock(weight.shape);
    return "fp8 per tensor";
  }
  const ScaleBlock block = scales.shape.size() == 4 ? ScaleBlock{128, 128} : kPerChannel;
  const Dims grid = GridFor(weight.shape, block);
  const Dims shape = block == kPerChannel ? Dims{grid[0]} : Dims{grid[0], 1, grid[1], 1};
  if (weight.shape.size() > 2) {
    FailUnsupported(input.FileOf(scales),
                    fmt::format("stacked ModelOpt experts have the scales {} of shape {}",
                                Quoted(scales.name), FormatDims(scales.shape)));
  }
  if (scales.shape != grid) input.Expect(scales, shape);
  weight.block = BlockFor(weight.shape, block);
  return "fp8 " + BlockName(block);
}

}  // namespace

void CheckModelOpt(const Config& config) {
  const auto check = [&](const Json& holder, const char* key = "quant_algo") {
    if (std::ranges::count(kAlgorithms, Word(holder[key])) > 0) return;
    FailUnsupported(config.path,
                    fmt::format("the ModelOpt {} is {}", key, Printable(holder[key].Dump())));
  };
  check(Settings(config));
  check(Settings(config), "moe_quant_algo");
  for (const Json::Member& layer : Settings(config)["quantized_layers"].members()) {
    check(layer.value);
  }
}

std::optional<Weight> RecogniseModelOpt(const StoredPtr& tensor, const RecogniserInput& input) {
  const bool fp4 = tensor->dtype == DType::kU8;
  if (tensor->shape.size() < 2 || !(fp4 || IsFp8(tensor->dtype))) return std::nullopt;
  if (input.config().family != "modelopt" && !(fp4 && input.Parsed<HasNvfp4Experts>())) {
    return std::nullopt;
  }
  // Stacked experts have no ".weight" of their own.
  const std::string prefix = tensor->name + (tensor->name.ends_with(".weight") ? "" : "_weight");
  Encoding weight{
      .shape = tensor->shape, .codes = {tensor}, .scales = input.Find(prefix, "_scale")};
  if (!weight.scales) return std::nullopt;
  const std::string scheme = fp4 ? FitNvfp4(weight, prefix, input) : FitFp8(weight, input);
  return MakeWeight(tensor->name, "modelopt " + scheme, std::move(weight));
}

}  // namespace tensorhaul::quant
