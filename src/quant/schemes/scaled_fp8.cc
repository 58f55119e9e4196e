// One scale for each tensor or output channel, as fbgemm, ComfyUI and many scripts write it.
#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

void CheckComfyFormat(const Json& layer, std::string_view name, const std::string& path) {
  const std::string format = layer.is_object() ? Word(layer["format"]) : Word(layer);
  if (format == "float8_e4m3fn" || format == "float8_e5m2") return;
  FailUnsupported(path,
                  fmt::format("layer {} has the ComfyUI format {}", Quoted(name), Quoted(format)));
}

}  // namespace

std::optional<Weight> RecogniseFbgemm(const StoredPtr& tensor, const RecogniserInput& input) {
  const Dims& shape = tensor->shape;
  if (input.config().family != "fbgemm_fp8" || !IsFp8(tensor->dtype) || shape.size() < 2) {
    return std::nullopt;
  }
  Encoding weight{.shape = shape,
                  .codes = {tensor},
                  .scales = input.Require(*tensor, tensor->name, "_scale"),
                  .block = BlockFor(shape, kPerChannel)};
  Dims expected = weight.grid();
  if (shape.size() == 3) {
    // Llama 4's experts are [experts, in, out], though one scale is stored as [experts, out, 1].
    weight.block = BlockFor(shape, {kWhole, 1});
    expected = weight.grid();
    if (weight.scales->shape != expected) std::swap(expected[1], expected[2]);
  }
  input.Expect(*weight.scales, expected);
  return MakeWeight(tensor->name, "fbgemm fp8 per channel", std::move(weight));
}

// The list may name its layers without the model's prefix, and then none is known to be sound.
void CheckComfy(const RecogniserInput& input) {
  for (const auto& [name, layer] : input.comfy_layers()) {
    if (!input.Find(name, ".weight")) CheckComfyFormat(*layer, name, input.catalog().path);
  }
}

std::optional<Weight> RecogniseComfy(const StoredPtr& tensor, const RecogniserInput& input) {
  const auto module = WithoutSuffix(tensor->name, ".weight");
  if (!module) return std::nullopt;
  if (const auto layer = input.comfy_layers().find(*module); layer != input.comfy_layers().end()) {
    CheckComfyFormat(*layer->second, *module, input.FileOf(*tensor));
  }
  if (ElementSize(tensor->dtype) != 1 || tensor->shape.empty()) return std::nullopt;
  const StoredPtr note = input.Find(*module, ".comfy_quant");
  if (note) CheckComfyFormat(input.ReadJson(*note), *module, input.FileOf(*note));
  if (!IsFp8(tensor->dtype)) return std::nullopt;
  StoredPtr scale = input.Find(*module, ".scale_weight");
  if (!scale && (note || input.catalog().metadata.contains(kComfyMetadataKey))) {
    scale = input.Require(*tensor, *module, ".weight_scale");
  }
  if (!scale) return std::nullopt;
  if (ElementCount(scale->shape) != 1 || !IsScaleType(scale->dtype)) {
    input.FailMisfit(*scale, "one float");
  }
  return MakeWeight(tensor->name, "comfyui fp8 per tensor",
                    {.shape = tensor->shape,
                     .codes = {tensor},
                     .scales = scale,
                     .block = WholeBlock(tensor->shape),
                     .scales_rounded_to_output = true},
                    {note});
}

namespace {

// Whether a model's config has a setting of a scheme that we have not recognised, which may for
// instance put two codes in each byte. ChatGLM's 8 bits are known to be plain.
bool SpeaksOfQuantization(const Json& config) {
  return std::ranges::any_of(config.members(), [](const Json::Member& member) {
    const Json& value = member.value;
    if (!member.key.starts_with("quantiz")) {
      return member.key.ends_with("_config") && SpeaksOfQuantization(value);
    }
    const int64_t bits = value.AsInt().value_or(0);
    return value.AsString() || !value.members().empty() || (bits != 0 && bits != 8);
  });
}

}  // namespace

std::optional<Weight> RecogniseBareScale(const StoredPtr& tensor, const RecogniserInput& input) {
  const bool int8 = tensor->dtype == DType::kI8;
  if ((!int8 && !IsFp8(tensor->dtype)) || !input.config().family.empty() ||
      tensor->shape.size() < 2 ||
      (!tensor->name.ends_with(".weight") && tensor->name != "weight")) {
    return std::nullopt;
  }
  Encoding weight{
      .shape = tensor->shape, .codes = {tensor}, .scales = input.Find(tensor->name, "_scale")};
  if (!weight.scales || !IsScaleType(weight.scales->dtype)) return std::nullopt;
  // ComfyUI's int8 may be rotated, and a number outside the tensors may be a zero point.
  const auto& metadata = input.catalog().metadata;
  if (metadata.contains(kComfyMetadataKey) ||
      metadata.contains(tensor->name + std::string(kScaleNote)) ||
      SpeaksOfQuantization(input.catalog().config)) {
    return std::nullopt;
  }
  const auto block = FitTensorOrRows(weight);
  if (!block) return std::nullopt;
  Weight result = MakeWeight(tensor->name, fmt::format("{} {}", int8 ? "int8" : "fp8", *block),
                             std::move(weight));
  result.is_inferred = true;
  return result;
}

}  // namespace tensorhaul::quant
