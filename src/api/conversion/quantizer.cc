#include "api/conversion/quantizer.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "exec/fp8_producer.h"
#include "model/architecture.h"
#include "model/fp8_modules.h"
#include "model/renaming.h"
#include "quant/skip_list.h"

namespace tensorhaul::api {
namespace {

using exec::kFp8Block;
using views::LogicalTensor;

// The module that a loader would replace, if the tensor is a matrix or a stack of experts.
std::optional<std::string_view> ModuleOf(const LogicalTensor& tensor) {
  if (!tensor.follows_dtype()) return std::nullopt;
  if (tensor.shape.size() == 2) return WithoutSuffix(tensor.name, ".weight");
  const std::string_view module = std::string_view(tensor.name).substr(0, tensor.name.rfind('.'));
  const bool experts = tensor.shape.size() == 3 && tensor.name.ends_with("_proj") &&
                       (module == "experts" || module.ends_with(".experts"));
  return experts ? std::optional(module) : std::nullopt;
}

// transformers takes the block to be the size divided by the number of blocks.
bool IsRagged(const Dims& shape) {
  return std::ranges::any_of(std::span(shape).last(2), [](int64_t size) {
    return size > kFp8Block && size % kFp8Block != 0;
  });
}

std::vector<std::string> ListModules(const std::set<std::string>& left,
                                     const std::set<std::string>& quantized) {
  quant::SkipListSpeller speller;
  for (const std::string& module : quantized) speller.AddQuantized(module);
  std::vector<std::string> entries;
  entries.reserve(left.size());
  for (const std::string& module : left) entries.push_back(speller.EntryFor(module));
  std::ranges::sort(entries, NaturalLess);
  return entries;
}

bool IsKept(const LogicalTensor& tensor, const ConvertOptions& options,
            const model::Fp8Modules& modules) {
  return (options.default_keep && modules.IsKeptByDefault(tensor.name)) ||
         model::MatchesAny(options.keep, tensor.name);
}

void CheckOptions(std::span<const LogicalTensor> tensors, const ConvertOptions& options,
                  const std::string& path) {
  if (options.dtype && !IsWideFloat(*options.dtype)) {
    Fail(ErrorKind::kInvalidArgument, "", "with quantize, dtype must be bf16, f16 or f32, not {}",
         DTypeName(*options.dtype));
  }
  for (const std::string& glob : options.keep) {
    const auto matches = [&](const LogicalTensor& t) {
      return MatchGlob(glob, t.name).has_value();
    };
    if (std::ranges::any_of(tensors, matches)) continue;
    Fail(ErrorKind::kInvalidArgument, path, "the keep pattern {} matches no tensor", Quoted(glob));
  }
}

// Names the chosen weights that transformers or PEFT would load with wrong values.
void WarnOfLoaders(std::span<const LogicalTensor* const> chosen, const model::Fp8Modules& modules,
                   std::vector<std::string>& warnings) {
  const auto warn = [&](const auto& applies, std::string_view text) {
    std::vector<std::string> names;
    for (const LogicalTensor* tensor : chosen) {
      if (applies(*tensor)) names.push_back(tensor->name);
    }
    if (!names.empty()) warnings.push_back(fmt::format("{}: {}", text, QuotedList(names)));
  };
  warn(
      [](const LogicalTensor& tensor) { return IsRagged(tensor.shape); },
      "transformers 5.17 fails or gives wrong values where it dequantizes a weight whose sides are "
      "not multiples of 128, as it does without a GPU; --keep leaves such weights alone");
  warn([](const LogicalTensor& tensor) { return tensor.shape.size() == 3; },
       modules.TypeWithOwnExperts().empty()
           ? "without an FP8 GPU, transformers 5.17 ignores the scales of fused experts, and so "
             "gives wrong values; --experts split or --keep avoids that"
           : "transformers 5.17 ignores the scales of this model's experts, and so gives wrong "
             "values; --keep leaves them alone");
  warn([](const LogicalTensor& tensor) { return model::IsPeftTensor(tensor.name); },
       "PEFT ignores the scales of an adapter, and so gives wrong values; --keep leaves it alone");
  if (const std::string_view type = modules.TypeWithOwnLinear(); !type.empty()) {
    warn([](const LogicalTensor&) { return true; },
         fmt::format(
             "on a GPU, transformers 5.17 ignores the scales in a {} model, whose layers are "
             "no plain nn.Linear; load it with dequantize=True in its quantization config",
             type));
  }
}

}  // namespace

Quantizer::Quantizer(std::span<const LogicalTensor> tensors, const OpenedCheckpoint& source,
                     const ConvertOptions& options, std::vector<std::string>& warnings)
    : source_(source) {
  const std::string& path = source.catalog.path;
  CheckOptions(tensors, options, path);
  const model::Fp8Modules modules(source.catalog.config);
  if (options.default_keep && !modules.TypeWithConv1d().empty()) {
    Fail(ErrorKind::kInvalidArgument, path,
         "the matrices of a {} model are not linear layers, so transformers would ignore their "
         "scales; give --no-default-keep to quantize them anyway",
         modules.TypeWithConv1d());
  }
  // A loader replaces a module whole, so one kept stack of experts keeps its sibling.
  std::set<std::string> left;
  for (const LogicalTensor& tensor : tensors) {
    const auto module = ModuleOf(tensor);
    if (module && (IsKept(tensor, options, modules) || ElementCount(tensor.shape) == 0))
      left.emplace(*module);
  }
  std::set<std::string> quantized;
  std::vector<const LogicalTensor*> chosen;
  for (const LogicalTensor& tensor : tensors) {
    const auto module = ModuleOf(tensor);
    if (!module || left.contains(std::string(*module))) continue;
    quantized.emplace(*module);
    chosen_[tensor.name];
    chosen.push_back(&tensor);
  }
  if (chosen_.empty() && std::ranges::any_of(tensors, model::IsPeftTensor, &LogicalTensor::name)) {
    Fail(ErrorKind::kInvalidArgument, path,
         "there is nothing to quantize but a PEFT adapter, whose loader would ignore the scales; "
         "merge it into its base first");
  }
  if (chosen_.empty()) {
    Fail(ErrorKind::kInvalidArgument, path,
         "there is nothing to quantize: no floating matrix named '*.weight' is left once the kept "
         "ones are set aside");
  }
  // A tied head is a linear layer that the checkpoint does not hold.
  for (const std::string& head : modules.TiedHeads()) {
    if (!quantized.contains(head)) left.insert(head);
  }
  modules_left_ = ListModules(left, quantized);
  WarnOfLoaders(chosen, modules, warnings);
  const auto is_experts = [](const std::string& m) { return m.ends_with(".experts"); };
  if (options.default_keep && !modules.TypeWithOwnExperts().empty() &&
      std::ranges::any_of(left, is_experts)) {
    warnings.push_back(
        fmt::format("the experts are not quantized, since transformers would ignore their scales "
                    "in a {} model; --no-default-keep quantizes them anyway",
                    modules.TypeWithOwnExperts()));
  }
}

std::optional<views::BlockLayout> Quantizer::BlockLayoutOf(const LogicalTensor& tensor) const {
  if (!chosen_.contains(tensor.name)) return std::nullopt;
  Dims block(tensor.shape.size(), 1);
  block.back() = block.end()[-2] = kFp8Block;
  return views::BlockLayout{std::move(block)};
}

void Quantizer::Add(OutputSpec& output, LogicalTensor tensor, DType dtype, int64_t group) {
  // In a quantized model, FP8 without a scale would pass for codes that have lost theirs.
  if (IsFp8(dtype)) dtype = source_.quantization.config.dtype;
  const auto chosen = chosen_.find(tensor.name);
  if (chosen == chosen_.end()) {
    output.Add(std::move(tensor), dtype, group);
    return;
  }
  dtype_ = dtype;
  output.tensors.push_back(
      exec::ProduceBlockFp8(std::move(tensor), dtype, group, source_.catalog.path, chosen->second));
}

void Quantizer::AddConfig(OutputSpec& output) const {
  Json modules = Json::Array();
  for (const std::string& module : modules_left_) modules.Append(Json::String(module));
  Json json = Json::Object();
  json.Set("quant_method", Json::String("fp8"))
      .Set("fmt", Json::String("e4m3"))
      .Set("activation_scheme", Json::String("dynamic"))
      .Set("weight_block_size", Json::Ints({kFp8Block, kFp8Block}))
      .Set("modules_to_not_convert", std::move(modules));
  if (output.config.is_object()) {
    output.config.Set("quantization_config", std::move(json));
  } else {
    quant::Embed({std::move(json), "", "fp8", dtype_}, output.metadata);
  }
}

std::vector<QuantizationError> Quantizer::Errors() const {
  std::vector<QuantizationError> errors;
  for (const auto& [name, tasks] : chosen_) {
    if (tasks.empty()) continue;  // Another process of the team wrote it.
    kernels::Squares sums;
    for (const kernels::Squares& task : tasks) {
      sums.values += task.values;
      sums.errors += task.errors;
    }
    errors.push_back({name, sums.values > 0 ? std::sqrt(sums.errors / sums.values) : 0});
  }
  std::ranges::stable_sort(errors, std::greater(), &QuantizationError::relative_error);
  return errors;
}

}  // namespace tensorhaul::api
