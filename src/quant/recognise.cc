#include "quant/recognise.h"

#include <algorithm>
#include <unordered_set>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

using formats::StoredPtr;
using formats::StoredTensor;

constexpr std::array<Recogniser, 2> kRecognisers = {RecogniseMxfp4, RecogniseFp8};
constexpr auto kKnownMethods = std::to_array<std::string_view>({"", "fp8", "mxfp8", "mxfp4"});

// Tensors that give away a scheme that we do not read, even where there is no config.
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

// Endings of the scales of a quantized module's input or output, after the module's name.
constexpr auto kActivationScales = std::to_array<std::string_view>(
    {".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub", ".output_scale",
     ".activation_scale", "_activation_scale", ".qscale_act", ".scale_input"});
constexpr auto kCacheScales = std::to_array<std::string_view>({".k_scale", ".v_scale"});

constexpr std::string_view kAsStored = "pass dequantize=False to read the tensors as stored";

[[noreturn]] void FailUnsupported(const std::string& path, const std::string& what) {
  Fail(ErrorKind::kUnsupported, path, "{}, which tensorhaul cannot dequantize; {}", what,
       kAsStored);
}

// Refuses a tensor that no recogniser took, but whose values are not what they seem.
void CheckPlain(const StoredTensor& tensor, const Context& context, bool quantized) {
  for (const Telltale& telltale : kTelltales) {
    if (tensor.name.ends_with(telltale.suffix)) {
      FailUnsupported(context.FileOf(tensor), fmt::format("tensor {} is quantized with {}",
                                                          Quoted(tensor.name), telltale.scheme));
    }
  }
  if (IsWideFloat(tensor.dtype) || tensor.shape.size() < 2) return;
  const auto module = WithoutSuffix(tensor.name, ".weight");
  for (const StoredPtr& scale :
       {context.Find(tensor.name, "_scale"), context.Find(tensor.name, "_scale_inv"),
        module ? context.Find(*module, ".scale") : nullptr,
        module ? context.Find(*module, ".scales") : nullptr}) {
    if (!scale) continue;
    FailUnsupported(
        context.FileOf(tensor),
        fmt::format("tensor {} is {} with the scale {} of shape {}", Quoted(tensor.name),
                    DTypeName(tensor.dtype), Quoted(scale->name), FormatDims(scale->shape)));
  }
  const bool blocks = tensor.dtype == DType::kU8 && tensor.name.ends_with("blocks");
  const bool packed = module && ElementSize(tensor.dtype) == 1 && tensor.dtype != DType::kBool;
  if (quantized && (IsFp8(tensor.dtype) || blocks || packed)) {
    const std::string scale = blocks ? tensor.name.substr(0, tensor.name.size() - 6) + "scales"
                                     : tensor.name + "_scale_inv";
    Fail(ErrorKind::kCorrupt, context.FileOf(tensor),
         "tensor {} holds {} codes, but its scale {} is missing; {}", Quoted(tensor.name),
         DTypeName(tensor.dtype), Quoted(scale), kAsStored);
  }
}

// Gives an activation scale to its module's weight, or to the list of those that have none.
void PlaceActivationScale(const StoredPtr& tensor,
                          const std::unordered_map<std::string_view, Weight*>& weights,
                          Recognition& result) {
  for (const std::string_view suffix : kActivationScales) {
    const auto module = WithoutSuffix(tensor->name, suffix);
    if (!module) continue;
    const auto owner = weights.find(std::string(*module) + (suffix[0] == '.' ? ".weight" : ""));
    if (owner != weights.end()) owner->second->stored.push_back(tensor);
    return;
  }
  const bool of_cache = std::ranges::any_of(
      kCacheScales, [&](std::string_view suffix) { return tensor->name.ends_with(suffix); });
  if (of_cache && ElementCount(tensor->shape) == 1) result.activation_scales.push_back(tensor);
}

void FindWeights(const formats::Catalog& catalog, const Context& context, Recognition& result) {
  if (std::ranges::count(kKnownMethods, result.config.method) == 0) {
    FailUnsupported(result.config.path,
                    "the model is quantized with " + Quoted(result.config.method));
  }
  std::unordered_set<const StoredTensor*> taken;
  for (const StoredPtr& tensor : catalog.tensors) {
    for (const Recogniser recognise : kRecognisers) {
      auto weight = recognise(tensor, context);
      if (!weight) continue;
      if (weight->name != tensor->name && context.Find(weight->name)) {
        Fail(ErrorKind::kCorrupt, context.FileOf(*tensor),
             "tensor {} is stored both as it is and as {}; {}", Quoted(weight->name),
             Quoted(tensor->name), kAsStored);
      }
      for (const StoredPtr& stored : weight->stored) taken.insert(stored.get());
      result.weights.push_back(std::move(*weight));
      break;
    }
  }
  const bool quantized = !result.weights.empty() || !result.config.method.empty();
  std::unordered_map<std::string_view, Weight*> by_name;
  for (Weight& weight : result.weights) by_name[weight.name] = &weight;
  for (const StoredPtr& tensor : catalog.tensors) {
    if (taken.contains(tensor.get())) continue;
    CheckPlain(*tensor, context, quantized);
    if (quantized) PlaceActivationScale(tensor, by_name, result);
  }
}

}  // namespace

Context::Context(const formats::Catalog& catalog, const Config& config,
                 const RecogniseOptions& options)
    : catalog_(catalog), config_(config), options_(options) {
  by_name_.reserve(catalog.tensors.size());
  for (const StoredPtr& tensor : catalog.tensors) by_name_.emplace(tensor->name, &tensor);
}

StoredPtr Context::Find(std::string_view base, std::string_view suffix) const {
  std::string name;
  name.reserve(base.size() + suffix.size());
  const auto found = by_name_.find(name.append(base).append(suffix));
  return found == by_name_.end() ? nullptr : *found->second;
}

const std::string& Context::FileOf(const StoredTensor& tensor) const {
  return tensor.file(catalog_.path);
}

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
