#include "quant/leftovers.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::quant {
namespace {

// Tensors that give away a scheme, and that no checkpoint has unless a weight has taken them.
struct Telltale {
  std::string_view suffix;
  std::string_view scheme;
};
constexpr auto kTelltales = std::to_array<Telltale>({
    {".qweight", "GPTQ or AWQ"},
    {".weight_packed", "compressed-tensors"},
    {".weight_scale_2", "ModelOpt NVFP4"},
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".scale_weight", "ComfyUI scaled FP8"},
    {".comfy_quant", "ComfyUI"},
    {"._weight_qdata", "torchao"},
});

// Tensors of layouts that need more than an Encoding can say.
constexpr auto kRefusedLayouts = std::to_array<Telltale>({
    {".pre_quant_scale", "a pre_quant_scale on its inputs"},
    {"._pre_quant_scale", "a pre_quant_scale on its inputs"},
    {".svdquant_lora_a", "an SVDQuant branch"},
    {".scale_packed", "the Marlin 2:4 layout"},
});

// Endings of the scales of a quantized module's input or output, after the module's name.
constexpr auto kActivationScales = std::to_array<std::string_view>(
    {".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub", ".output_scale",
     ".output_zero_point", ".activation_scale", "_activation_scale", "_input_scale", ".qscale_act",
     ".scale_input"});
constexpr auto kCacheScales =
    std::to_array<std::string_view>({".k_scale", ".v_scale", ".kv_scale", ".prob_output_scale"});
// compressed-tensors may have these for each head.
constexpr auto kAttentionScales = std::to_array<std::string_view>(
    {".q_scale", ".k_scale", ".v_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point"});
constexpr auto kModelOptCacheBiases =
    std::to_array<std::string_view>({".k_proj.k_bias", ".v_proj.v_bias"});

bool IsCacheScale(const StoredTensor& tensor, std::string_view method) {
  const auto is_among = [&](std::span<const std::string_view> suffixes) {
    return std::ranges::any_of(
        suffixes, [&](std::string_view suffix) { return tensor.name.ends_with(suffix); });
  };
  if (method == "modelopt" && is_among(kModelOptCacheBiases)) return true;
  if (method == "compressed-tensors" && is_among(kAttentionScales)) {
    return tensor.shape.empty() || tensor.shape.back() == 1;
  }
  return is_among(kCacheScales) && ElementCount(tensor.shape) == 1;
}

// ComfyUI's older files announce their scales with a tensor of no or two elements.
bool IsComfyMarker(const StoredTensor& tensor) {
  return (tensor.name == "scaled_fp8" || tensor.name.ends_with(".scaled_fp8")) &&
         ElementCount(tensor.shape) <= 2;
}

}  // namespace

void FailScaled(const StoredTensor& codes, const StoredTensor& scale,
                const RecogniserInput& input) {
  FailUnsupported(input.FileOf(codes),
                  fmt::format("tensor {} is {} with the scale {} of shape {}", Quoted(codes.name),
                              DTypeName(codes.dtype), Quoted(scale.name), FormatDims(scale.shape)));
}

void CheckPlain(const StoredTensor& tensor, const RecogniserInput& input,
                std::string_view scale_suffix, bool quantized) {
  for (const Telltale& telltale : kTelltales) {
    if (!tensor.name.ends_with(telltale.suffix)) continue;
    Fail(ErrorKind::kUnsupported, input.FileOf(tensor),
         "tensor {} is quantized with {}, but the config or a tensor that goes with it is missing "
         "or of another kind, so tensorhaul cannot dequantize it; {}",
         Quoted(tensor.name), telltale.scheme, kAsStored);
  }
  for (const Telltale& layout : kRefusedLayouts) {
    if (!quantized || !tensor.name.ends_with(layout.suffix)) continue;
    FailUnsupported(input.FileOf(tensor), fmt::format("tensor {} shows that its module has {}",
                                                      Quoted(tensor.name), layout.scheme));
  }
  if (IsWideFloat(tensor.dtype) || tensor.shape.size() < 2) return;
  const auto module = WithoutSuffix(tensor.name, ".weight");
  for (const StoredPtr& scale :
       {input.Find(tensor.name, "_scale"), input.Find(tensor.name, "_scale_inv"),
        input.Find(tensor.name, "_weight_scale"), module ? input.Find(*module, ".scale") : nullptr,
        module ? input.Find(*module, ".scale_inv") : nullptr,
        module ? input.Find(*module, ".scales") : nullptr}) {
    if (scale) FailScaled(tensor, *scale, input);
  }
  const auto& metadata = input.catalog().metadata;
  if (const auto note =
          metadata.empty() ? metadata.end() : metadata.find(tensor.name + std::string(kScaleNote));
      note != metadata.end() && CanHoldCodes(tensor.dtype)) {
    FailUnsupported(
        input.FileOf(tensor),
        fmt::format("tensor {} is {} with the scale {} outside the tensors", Quoted(tensor.name),
                    DTypeName(tensor.dtype), Quoted(note->second)));
  }
  const bool blocks = tensor.dtype == DType::kU8 && tensor.name.ends_with("blocks");
  const bool stacked =
      tensor.name.ends_with("_proj") && tensor.name.find("experts.") != std::string::npos;
  const bool packed = (module || stacked) && CanHoldCodes(tensor.dtype);
  // The scale of one shard's weight may lie in another shard.
  const std::string& path = input.catalog().path;
  const bool lone_shard =
      input.FileOf(tensor) == path && path.find("-of-", path.rfind('/') + 1) != std::string::npos;
  if ((quantized || (lone_shard && module && IsFp8(tensor.dtype))) &&
      (IsFp8(tensor.dtype) || blocks || packed)) {
    std::string scale = tensor.name + std::string(scale_suffix);
    if (blocks) scale = tensor.name.substr(0, tensor.name.size() - 6) + "scales";
    if (module && input.config().family == "mlx") scale = std::string(*module) + ".scales";
    if (module && input.config().family == "bitsandbytes" && tensor.dtype == DType::kI8) {
      scale = std::string(*module) + ".SCB";
    }
    Fail(ErrorKind::kCorrupt, input.FileOf(tensor),
         "tensor {} holds {} codes, but its scale {} is missing; {}", Quoted(tensor.name),
         DTypeName(tensor.dtype), Quoted(scale), kAsStored);
  }
}

void PlaceActivationScale(const StoredPtr& tensor, FlatMap<std::string_view, Weight*>& weights,
                          Recognition& result) {
  for (const std::string_view suffix : kActivationScales) {
    const auto module = WithoutSuffix(tensor->name, suffix);
    if (!module) continue;
    if (weights.size() == 0) {
      for (Weight& weight : result.weights) weights.Insert(weight.name, &weight);
    }
    Weight* const* const owner =
        weights.Find(std::string(*module) + (suffix[0] == '.' ? ".weight" : ""));
    if (owner != nullptr) (*owner)->stored.push_back(tensor);
    return;
  }
  if (IsCacheScale(*tensor, result.config.family) || IsComfyMarker(*tensor))
    result.activation_scales.push_back(tensor);
}

}  // namespace tensorhaul::quant
