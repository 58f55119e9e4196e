// AMD's Quark. Its config gives each module a spec, and the spec says how the tensors lie.
#include <algorithm>
#include <unordered_map>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

using Packing = PackedInts::Packing;

// The specs of the weights. They lie in the config.
struct Specs {
  std::unordered_map<std::string_view, const Json*> by_name;
  std::vector<std::pair<std::string_view, const Json*>> by_pattern;
  const Json* otherwise;
  bool interleaved;
};

Specs ParseSpecs(const Config& config) {
  const Json& linear = config.json["layer_type_quant_config"]["Linear"];
  Specs specs{{},
              {},
              &(linear.is_null() ? config.json["global_quant_config"] : linear)["weight"],
              Word(config.json["export"]["pack_method"]) != "order"};
  for (const Json::Member& layer : config.json["layer_quant_config"].members()) {
    if (layer.key.find_first_of("?[") != std::string::npos) {
      FailUnsupported(config.path, "layer_quant_config has the pattern " + Quoted(layer.key));
    }
    if (layer.key.find('*') == std::string::npos) {
      specs.by_name.emplace(layer.key, &layer.value["weight"]);
    } else {
      specs.by_pattern.emplace_back(layer.key, &layer.value["weight"]);
    }
  }
  return specs;
}

const Json& SpecOf(std::string_view module, const Specs& specs) {
  if (const auto own = specs.by_name.find(module); own != specs.by_name.end()) return *own->second;
  for (const auto& [pattern, spec] : specs.by_pattern) {
    if (MatchGlob(pattern, module)) return *spec;
  }
  return *specs.otherwise;
}

// Each of these completes the encoding and returns the name of its block, or gives nothing if
// the spec is of a kind that we do not know.

std::optional<std::string> FitBytes(Encoding& weight, const Json& spec,
                                    const RecogniserInput& input) {
  const std::string scheme = Word(spec["qscheme"]);
  const Dims& scales = weight.scales->shape;
  input.Expect(*weight.scales, scales);
  if (scheme == "per_block") {
    const auto block = ParseBlock(spec["block_size"]);
    if (!block) return std::nullopt;
    weight.block = BlockFor(weight.shape, *block);
    input.Expect(*weight.scales, weight.grid());
    return BlockName(*block);
  }
  if (scheme != "per_tensor" && (scheme != "per_channel" || spec["ch_axis"].AsInt() != 0))
    return {};
  if (auto block = FitTensorOrRows(weight)) return block;
  input.FailMisfit(*weight.scales, "one scale, or one for each row");
}

std::optional<std::string> FitMxfp4(Encoding& weight, const Json& spec,
                                    const RecogniserInput& input) {
  if (spec["group_size"].AsInt() != kMxBlock[1] || Word(spec["scale_format"]) != "e8m0") return {};
  weight.shape = input.Unpacked(*weight.codes.tensor, 1, 2);
  weight.codes = Nibbles(weight.codes.tensor, kE2m1);
  weight.block = BlockFor(weight.shape, kMxBlock);
  weight.scale_kind = Encoding::Scales::kExponentOrInfinity;
  input.Expect(*weight.scales, weight.grid(), DType::kU8);
  return BlockName(kMxBlock);
}

// As AWQ has them: [in, out / 8].
std::optional<std::string> FitInt4(Encoding& weight, const Json& spec,
                                   const RecogniserInput& input) {
  const int64_t size = spec["group_size"].AsInt().value_or(0);
  if (size < 1 || !weight.zeros.tensor) return std::nullopt;
  weight.shape = input.Unpacked(*weight.codes.tensor, 1, 8);
  weight.block = BlockFor(weight.shape, {size, 1});
  input.Expect(*weight.scales, weight.grid());
  input.Expect(*weight.zeros.tensor, {weight.grid()[0], weight.shape[1] / 8}, DType::kI32);
  for (PackedInts* fields : {&weight.codes, &weight.zeros}) {
    fields->packing = Packing::kAlongRows;
    fields->signed_nibbles = Word(spec["dtype"]) == "int4";
    fields->format = {.bits = 4,
                      .offset = fields->signed_nibbles ? 8 : 0,
                      .interleaved = input.Parsed<ParseSpecs>().interleaved};
  }
  return BlockName({1, size});
}

}  // namespace

void CheckQuark(const Config& config) {
  const Json& algorithms = config.json["algo_config"];
  const auto check = [&](const Json& algorithm) {
    const std::string name = Word(algorithm["name"]);
    if (name != "rotation" && name != "quarot") return;
    FailUnsupported(config.path, "Quark's algo_config has a " + name);
  };
  check(algorithms);
  for (const Json::Member& item : algorithms.members()) check(item.value);
}

std::optional<Weight> RecogniseQuark(const StoredPtr& tensor, const RecogniserInput& input) {
  if (input.config().family != "quark" || !CanHoldCodes(tensor->dtype)) return std::nullopt;
  const auto module = WithoutSuffix(tensor->name, ".weight");
  if (!module || tensor->shape.size() != 2) return std::nullopt;
  const Json& spec = SpecOf(*module, input.Parsed<ParseSpecs>());
  const std::string type = Word(spec["dtype"]);
  const int64_t axis = spec["ch_axis"].AsInt().value_or(0);
  const bool groups = Word(spec["qscheme"]) == "per_group" && (axis == 1 || axis == -1);
  const bool inverse_name = input.Find(tensor->name, "_scale_inv") != nullptr;
  Encoding weight{
      .shape = tensor->shape,
      .codes = {tensor},
      .scales = input.Require(*tensor, tensor->name, inverse_name ? "_scale_inv" : "_scale"),
      .zeros = {input.Find(tensor->name, "_zero_point")}};
  const StoredPtr zeros = weight.zeros.tensor;
  const bool int4 = groups && (type == "int4" || type == "uint4") && tensor->dtype == DType::kI32;
  std::optional<std::string> block;
  if (int4) {
    block = FitInt4(weight, spec, input);
  } else if (groups && type == "fp4" && tensor->dtype == DType::kU8 && !zeros) {
    block = FitMxfp4(weight, spec, input);
  } else if (type.starts_with("fp8_e")
                 ? IsFp8(tensor->dtype) && !zeros
                 : type == DTypeName(tensor->dtype) && type.ends_with("int8")) {
    block = FitBytes(weight, spec, input);
    if (block && zeros) input.Expect(*zeros, weight.scales->shape, tensor->dtype);
  }
  if (!block) {
    Json shown = Json::Object();
    for (const char* key : {"dtype", "qscheme", "ch_axis", "group_size", "scale_format"}) {
      if (!spec[key].is_null()) shown.Set(key, spec[key]);
    }
    FailUnsupported(
        input.FileOf(*tensor),
        fmt::format("tensor {} is {} with the Quark spec {}", Quoted(tensor->name),
                    DTypeName(tensor->dtype), Printable((spec.is_object() ? shown : spec).Dump())));
  }
  input.Forbid(tensor->name, "_scale_2");
  Weight result =
      MakeWeight(tensor->name, fmt::format("quark {} {}", type, *block), std::move(weight));
  result.transposed = int4;
  return result;
}

}  // namespace tensorhaul::quant
