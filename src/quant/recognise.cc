#include "quant/recognise.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

using formats::StoredPtr;
using formats::StoredTensor;

constexpr auto kRecognisers = std::to_array<Recogniser>(
    {RecogniseBitsAndBytes, RecogniseComfy, RecogniseCompressedTensors, RecogniseFbgemm,
     RecogniseGptqOrAwq, RecogniseModelOpt, RecogniseMxfp4, RecogniseFp8});

struct Method {
  std::string_view name;          // As quant_method has it.
  std::string_view scale_suffix;  // After the name of a weight that has lost its scale.
  void (*check)(const Config&) = nullptr;
};
constexpr auto kMethods = std::to_array<Method>({
    {"", "_scale_inv"},
    {"awq", "_scale", CheckAwq},
    {"bitsandbytes", ".absmax"},
    {"compressed-tensors", "_scale", CheckCompressedTensors},
    {"fbgemm_fp8", "_scale"},
    {"fp8", "_scale_inv"},
    {"gptq", "_scale", CheckGptq},
    {"modelopt", "_scale", CheckModelOpt},
    {"mxfp4", "_scale_inv"},
    {"mxfp8", "_scale_inv"},
});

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
});

// Tensors of layouts that need more than a Description can say.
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
    std::to_array<std::string_view>({".k_scale", ".v_scale", ".kv_scale"});
// compressed-tensors may have these for each head.
constexpr auto kAttentionScales = std::to_array<std::string_view>(
    {".q_scale", ".k_scale", ".v_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point"});
constexpr auto kModelOptCacheBiases =
    std::to_array<std::string_view>({".k_proj.k_bias", ".v_proj.v_bias"});

// Refuses a tensor that no recogniser took, but whose values are not what they seem.
void CheckPlain(const StoredTensor& tensor, const Context& context, const Method& method,
                bool quantized) {
  for (const Telltale& telltale : kTelltales) {
    if (!tensor.name.ends_with(telltale.suffix)) continue;
    Fail(ErrorKind::kUnsupported, context.FileOf(tensor),
         "tensor {} is quantized with {}, but the config or a tensor that goes with it is missing "
         "or of another kind, so tensorhaul cannot dequantize it; {}",
         Quoted(tensor.name), telltale.scheme, kAsStored);
  }
  for (const Telltale& layout : kRefusedLayouts) {
    if (!quantized || !tensor.name.ends_with(layout.suffix)) continue;
    FailUnsupported(context.FileOf(tensor), fmt::format("tensor {} shows that its module has {}",
                                                        Quoted(tensor.name), layout.scheme));
  }
  if (IsWideFloat(tensor.dtype) || tensor.shape.size() < 2) return;
  const auto module = WithoutSuffix(tensor.name, ".weight");
  for (const StoredPtr& scale :
       {context.Find(tensor.name, "_scale"), context.Find(tensor.name, "_scale_inv"),
        context.Find(tensor.name, "_weight_scale"),
        module ? context.Find(*module, ".scale") : nullptr,
        module ? context.Find(*module, ".scale_inv") : nullptr,
        module ? context.Find(*module, ".scales") : nullptr}) {
    if (!scale) continue;
    FailUnsupported(
        context.FileOf(tensor),
        fmt::format("tensor {} is {} with the scale {} of shape {}", Quoted(tensor.name),
                    DTypeName(tensor.dtype), Quoted(scale->name), FormatDims(scale->shape)));
  }
  const bool blocks = tensor.dtype == DType::kU8 && tensor.name.ends_with("blocks");
  const bool stacked =
      tensor.name.ends_with("_proj") && tensor.name.find("experts.") != std::string::npos;
  const bool packed =
      (module || stacked) && ElementSize(tensor.dtype) == 1 && tensor.dtype != DType::kBool;
  // The scale of one shard's weight may lie in another shard.
  const std::string& path = context.catalog().path;
  const bool lone_shard =
      context.FileOf(tensor) == path && path.find("-of-", path.rfind('/') + 1) != std::string::npos;
  if ((quantized || (lone_shard && module && IsFp8(tensor.dtype))) &&
      (IsFp8(tensor.dtype) || blocks || packed)) {
    std::string scale = tensor.name + std::string(method.scale_suffix);
    if (blocks) scale = tensor.name.substr(0, tensor.name.size() - 6) + "scales";
    if (module && method.name == "bitsandbytes" && tensor.dtype == DType::kI8) {
      scale = std::string(*module) + ".SCB";
    }
    Fail(ErrorKind::kCorrupt, context.FileOf(tensor),
         "tensor {} holds {} codes, but its scale {} is missing; {}", Quoted(tensor.name),
         DTypeName(tensor.dtype), Quoted(scale), kAsStored);
  }
}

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

// Gives an activation scale to its module's weight; one of a module that is not quantized stays a
// plain tensor. Scales of the cache, which have no weight, go to their own list.
void PlaceActivationScale(const StoredPtr& tensor,
                          const FlatMap<std::string_view, Weight*>& weights, Recognition& result) {
  for (const std::string_view suffix : kActivationScales) {
    const auto module = WithoutSuffix(tensor->name, suffix);
    if (!module) continue;
    Weight* const* const owner =
        weights.Find(std::string(*module) + (suffix[0] == '.' ? ".weight" : ""));
    if (owner != nullptr) (*owner)->stored.push_back(tensor);
    return;
  }
  if (IsCacheScale(*tensor, result.config.method) || IsComfyMarker(*tensor))
    result.activation_scales.push_back(tensor);
}

void FindWeights(const formats::Catalog& catalog, const Context& context, Recognition& result) {
  const auto method = std::ranges::find(kMethods, result.config.method, &Method::name);
  if (method == kMethods.end()) {
    FailUnsupported(result.config.path,
                    "the model is quantized with " + Quoted(result.config.method));
  }
  if (method->check != nullptr) method->check(result.config);
  CheckComfy(catalog);
  FlatMap<const StoredTensor*, bool> taken(catalog.tensors.size());
  for (const StoredPtr& tensor : catalog.tensors) {
    for (const Recogniser recognise : kRecognisers) {
      auto weight = recognise(tensor, context);
      if (!weight) continue;
      if (weight->name != tensor->name && context.Find(weight->name)) {
        Fail(ErrorKind::kCorrupt, context.FileOf(*tensor),
             "tensor {} is stored both as it is and as {}; {}", Quoted(weight->name),
             Quoted(tensor->name), kAsStored);
      }
      for (const StoredPtr& stored : weight->stored) taken.Insert(stored.get(), true);
      result.weights.push_back(std::move(*weight));
      break;
    }
  }
  const bool quantized = !result.weights.empty() || !result.config.method.empty();
  FlatMap<std::string_view, Weight*> by_name(result.weights.size());
  for (Weight& weight : result.weights) by_name.Insert(weight.name, &weight);
  for (const StoredPtr& tensor : catalog.tensors) {
    if (taken.Find(tensor.get()) != nullptr) continue;
    CheckPlain(*tensor, context, *method, quantized);
    if (quantized) PlaceActivationScale(tensor, by_name, result);
  }
}

}  // namespace

Recognition Recognise(const formats::Catalog& catalog, const RecogniseOptions& options) {
  if (options.block_size && std::ranges::min(*options.block_size) < 1) {
    Fail(ErrorKind::kInvalidArgument, "", "the block size must be positive");
  }
  Recognition result;
  try {
    result.config = Config::Find(catalog);
    FindWeights(catalog, Context(catalog, result.config, options), result);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIo) throw;
    result.weights.clear();
    result.activation_scales.clear();
    result.problem = error;
  }
  return result;
}

}  // namespace tensorhaul::quant
