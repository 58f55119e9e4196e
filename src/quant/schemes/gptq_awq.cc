// GPTQ and AWQ share their tensors' names, and both store the transpose: [in, out].
#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

using Packing = PackedInts::Packing;

// The first of two spellings that the config has.
const Json& Setting(const Json& json, std::string_view key, std::string_view other_key) {
  return json[key].is_null() ? json[other_key] : json[key];
}

// These are the formats of AutoRound's own loader.
std::string AutoRoundFormat(const Config& config) {
  std::string packing = AutoRoundPacking(config);
  const bool stated = !config.json["packing_format"].is_null();
  if (packing.find("gptqmodel") != std::string::npos || (stated && packing == "auto_round")) {
    return "gptq_v2";
  }
  if (packing.empty() || packing == "auto" || packing.find("gptq") != std::string::npos) {
    return "gptq";
  }
  return packing;
}

std::string GptqFormat(const Config& config) {
  if (IsAutoRound(config)) return AutoRoundFormat(config);
  if (config.json["is_marlin_format"].AsBool().value_or(false)) return "marlin";
  const std::string format = Word(Setting(config.json, "checkpoint_format", "format"));
  return format.empty() ? "gptq" : format;
}

// The config's value, and those of its overrides for single modules. The shapes choose among them.
std::set<int64_t> Choices(const Config& config, std::string_view key, std::string_view old_key) {
  std::set<int64_t> values;
  if (const auto value = Setting(config.json, key, old_key).AsInt()) values.insert(*value);
  for (const Json::Member& rule : Setting(config.json, "dynamic", "extra_config").members()) {
    // AutoRound also lists the modules that it left alone.
    if (rule.value["bits"].AsInt() >= 16) continue;
    if (const auto value = rule.value[key].AsInt()) values.insert(*value);
  }
  if (values.empty()) Fail(ErrorKind::kCorrupt, config.path, "{} is not given as a number", key);
  return values;
}

std::set<int64_t> BitWidths(const Config& config) { return Choices(config, "bits", "w_bit"); }
std::set<int64_t> GroupSizes(const Config& config) {
  return Choices(config, "group_size", "q_group_size");
}
bool IsOrdered(const Config& config) { return config.json["desc_act"].AsBool().value_or(false); }

struct AwqPacking {
  bool interleaved;
  bool is_signed;
};

// Only Quark states a pack_method, and only its symmetric codes are signed.
AwqPacking AwqPackingOf(const Config& config) {
  const std::string method =
      Word(config.json["pack_method"].is_null() ? config.json["export"]["pack_method"]
                                                : config.json["pack_method"]);
  if (!method.empty() && method != "order" && method != "reorder") {
    FailUnsupported(config.path, "the AWQ pack_method is " + Quoted(method));
  }
  return {method != "order", !method.empty() && config.json["zero_point"].AsBool() == false};
}

int ChooseBits(const StoredTensor& zeros, int64_t columns, const RecogniserInput& input) {
  const std::set<int64_t>& choices = input.Parsed<BitWidths>();
  for (const int64_t bits : choices) {
    if (bits >= 1 && bits <= 8 && zeros.shape.size() == 2 &&
        zeros.shape[1] == CeilDiv(columns * bits, 32)) {
      return static_cast<int>(bits);
    }
  }
  input.FailMisfit(zeros,
                   fmt::format("{} zero points of {} bits in each row", columns, *choices.begin()));
}

// Sets the block, and returns its name.
std::string ChooseGroups(Encoding& weight, bool has_index, const RecogniserInput& input) {
  const std::set<int64_t>& choices = input.Parsed<GroupSizes>();
  std::optional<int64_t> chosen;
  for (const int64_t size : choices) {
    if (size < 1 && size != kWhole) continue;
    if (GridFor(weight.shape, {size, 1}) != weight.scales->shape) continue;
    if (chosen && !has_index && weight.scales->shape[0] > 1) {
      input.FailMisfit(*weight.scales, "a g_idx, since several group sizes of the config fit");
    }
    chosen = size;
  }
  if (!chosen) {
    input.FailMisfit(*weight.scales,
                     fmt::format("a scale for each group of {} rows in its shape {}",
                                 *choices.begin(), FormatDims(weight.shape)));
  }
  weight.block = BlockFor(weight.shape, {*chosen, 1});
  return BlockName({1, *chosen});
}

// AWQ multiplies the columns of the projection that follows a GELU by these, and its loader divides
// the activation by them. The plain model has no place for that but the weight.
StoredPtr FindActivationScales(std::string_view module, const RecogniserInput& input) {
  for (const char* next : {".c_proj", ".dense_4h_to_h", ".down_proj", ".fc_out", ".fc2"}) {
    const auto block = WithoutSuffix(module, next);
    if (!block) continue;
    if (StoredPtr scales = input.Find(*block, ".act.scales")) return scales;
    return input.Find(*block, ".gelu_impl.scales");
  }
  return nullptr;
}

void CheckAutoRound(const Config& config) {
  if (!IsAutoRound(config)) return;
  if (const std::string type = config.Word("data_type");
      !type.empty() && !type.starts_with("int")) {
    FailUnsupported(config.path, "the AutoRound data_type is " + Quoted(type));
  }
  if (config.json["act_bits"].AsInt().value_or(16) < 16) {
    FailUnsupported(config.path, "the AutoRound act_bits are below 16");
  }
}

// Completes an encoding that has its codes and its shape.
Weight Finish(Encoding weight, std::string_view module, const StoredPtr& index,
              const RecogniserInput& input) {
  const std::string groups = ChooseGroups(weight, index != nullptr, input);
  const int bits = weight.codes.format.bits;
  input.Expect(*weight.scales, weight.grid());
  input.Expect(*weight.zeros.tensor, {weight.grid()[0], CeilDiv(weight.shape[1] * bits, 32)},
               DType::kI32);
  weight.zeros.format = weight.codes.format;
  weight.rounding = weight.scales->dtype;
  if (index) SetGroupIndex(weight, index, 0, input);
  if (input.config().family == "awq") weight.row_divisors = FindActivationScales(module, input);
  const StoredPtr divisors = weight.row_divisors;
  if (divisors) input.Expect(*divisors, {weight.shape[0]});
  Weight result = MakeWeight(std::string(module) + ".weight",
                             fmt::format("{} int{} {}", input.config().family, bits, groups),
                             std::move(weight));
  // They belong to another module, so they do not follow the weight's name.
  std::erase(result.stored, divisors);
  result.transposed = true;
  RestoreConv1d(result, input.config());
  return result;
}

}  // namespace

void CheckGptq(const Config& config) {
  CheckAutoRound(config);
  if (const std::string format = GptqFormat(config); format != "gptq" && format != "gptq_v2") {
    FailUnsupported(config.path, fmt::format("the {} is {}",
                                             IsAutoRound(config) ? "AutoRound packing_format"
                                                                 : "GPTQ checkpoint_format",
                                             Quoted(format)));
  }
  for (const int64_t bits : BitWidths(config)) {
    if ((bits >= 2 && bits <= 4) || bits == 8) continue;
    FailUnsupported(config.path, "the model is GPTQ with " + Counted(bits, "bit"));
  }
}

void CheckAwq(const Config& config) {
  CheckAutoRound(config);
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    const std::string layout = config.Word(key);
    if (layout.empty() || layout == "gemm") continue;
    FailUnsupported(config.path, fmt::format("the AWQ {} is {}", key, Quoted(layout)));
  }
  if (config.Word("backend") == "llm-awq") {
    FailUnsupported(config.path, "the AWQ backend is 'llm-awq'");
  }
  for (const int64_t bits : BitWidths(config)) {
    if (bits != 4) FailUnsupported(config.path, "the model is AWQ with " + Counted(bits, "bit"));
  }
}

std::optional<Weight> RecogniseGptqOrAwq(const StoredPtr& tensor, const RecogniserInput& input) {
  const Config& config = input.config();
  const auto module = WithoutSuffix(tensor->name, ".qweight");
  if (!module || (config.family != "gptq" && config.family != "awq")) return std::nullopt;
  if (tensor->dtype != DType::kI32 || tensor->shape.size() != 2) {
    FailUnsupported(
        input.FileOf(*tensor),
        fmt::format("tensor {} has the pack_dtype {} and shape {}", Quoted(tensor->name),
                    DTypeName(tensor->dtype), FormatDims(tensor->shape)));
  }
  Encoding weight{.scales = input.Require(*tensor, *module, ".scales"),
                  .zeros = {input.Require(*tensor, *module, ".qzeros"), Packing::kAlongRows}};
  if (config.family == "awq") {
    weight.shape = input.Unpacked(*tensor, 1, 8);
    const AwqPacking& packing = input.Parsed<AwqPackingOf>();
    weight.codes = {
        tensor,
        Packing::kAlongRows,
        {.bits = 4, .offset = packing.is_signed ? 8 : 0, .interleaved = packing.interleaved}};
    weight.codes.signed_nibbles = weight.zeros.signed_nibbles = packing.is_signed;
    return Finish(std::move(weight), *module, nullptr, input);
  }

  weight.shape = input.Unpacked(*tensor, 0, 32);
  const int bits = ChooseBits(*weight.zeros.tensor, weight.shape[1], input);
  const StoredPtr index = input.Parsed<IsOrdered>() ? input.Require(*tensor, *module, ".g_idx")
                                                    : input.Find(*module, ".g_idx");
  weight.shape[0] /= bits;
  // The last word of a column need not be full.
  if (index && index->shape.size() == 1 && index->shape[0] < weight.shape[0] &&
      CeilDiv(index->shape[0] * bits, 32) == tensor->shape[0]) {
    weight.shape[0] = index->shape[0];
  }
  weight.codes = {tensor, Packing::kDownColumns, {.bits = bits}};
  weight.zeros.less_one = input.Parsed<GptqFormat>() == "gptq";
  return Finish(std::move(weight), *module, index, input);
}

}  // namespace tensorhaul::quant
