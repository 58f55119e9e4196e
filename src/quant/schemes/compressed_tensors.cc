#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

using Packing = PackedInts::Packing;

constexpr auto kFormats = std::to_array<std::string_view>(
    {"", "dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized",
     "pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized"});

// What one of `config_groups` says of its weights.
struct Group {
  int bits = 8;
  bool floats = false;
  bool symmetric = true;
  bool ordered = false;  // The weights have a group index.
  ScaleBlock block{};

  auto operator<=>(const Group&) const = default;
};

// The modules that a group is for. The texts lie in the config.
struct Targets {
  std::unordered_set<std::string_view> names;
  std::vector<std::string_view> patterns;
};

struct Tensors {
  StoredPtr codes, scales, zeros, group_index, global_scale, shape;
  bool packed = false;
};

Group ParseGroup(const Json& weights, const Config& config) {
  const int64_t bits = weights["num_bits"].AsInt().value_or(8);
  const int64_t size = weights["group_size"].AsInt().value_or(0);
  const std::string order = Word(weights["actorder"]);
  std::string strategy = Word(weights["strategy"]);
  if (strategy.empty()) strategy = size > 0 ? "group" : size < 0 ? "channel" : "tensor";
  Group group{.bits = static_cast<int>(std::clamp<int64_t>(bits, 0, 9)),
              .floats = Word(weights["type"]) == "float",
              .symmetric = weights["symmetric"].AsBool().value_or(true),
              .ordered = order == "group" || order == "dynamic" ||
                         weights["actorder"].AsBool().value_or(false)};
  if (strategy == "tensor" || strategy == "channel") {
    group.block = strategy == "tensor" ? kPerTensor : kPerChannel;
  } else if (strategy == "group" || strategy == "tensor_group") {
    group.block = {1, std::max<int64_t>(size, 0)};
  } else if (strategy == "block") {
    group.block = ParseBlock(weights["block_structure"]).value_or(ScaleBlock{});
  }
  if (bits < 1 || bits > 8 || std::ranges::count(group.block, 0) > 0 ||
      (group.floats && !group.symmetric)) {
    FailUnsupported(config.path, "a config group has the weights " + Printable(weights.Dump()));
  }
  return group;
}

// Groups that say the same count as one.
std::map<Group, Targets> ParseGroups(const Config& config) {
  std::map<Group, Targets> groups;
  for (const Json::Member& member : config.json["config_groups"].members()) {
    if (!member.value["weights"].is_object()) continue;
    Targets& targets = groups[ParseGroup(member.value["weights"], config)];
    for (const Json::Member& item : member.value["targets"].members()) {
      const std::string_view target = item.value.AsString().value_or("");
      targets.names.insert(target);
      if (target.starts_with("re:")) targets.patterns.push_back(target.substr(3));
    }
  }
  return groups;
}

bool PacksDensely(const Config& config) { return !NaturalLess(config.Word("version"), "0.18"); }

// Patterns are read only if they are plain text between ".*"s; of others, nothing is known.
std::optional<bool> Matches(std::string_view pattern, std::string_view module) {
  if (pattern.starts_with('^')) pattern.remove_prefix(1);
  const auto anchored = WithoutSuffix(pattern, "$");
  pattern = anchored.value_or(pattern);
  std::string glob;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view pair = pattern.substr(i, 2);
    if (pair == ".*" || pair == "\\.") {
      ++i;
    } else if (std::string_view("\\^$*+?()[]{}|").find(pattern[i]) != std::string_view::npos) {
      return std::nullopt;
    }
    glob += pattern[i];
  }
  return MatchGlob(anchored ? glob : glob + "*", module).has_value();
}

// Lower is stronger: the module's own name, then patterns in alphabetical order, then the rest.
using Claim = std::pair<int, std::string_view>;

Claim ClaimOn(std::string_view module, const Targets& targets, bool if_unreadable_match = false) {
  if (targets.names.contains(module)) return {0, ""};
  Claim claim = {2, ""};
  for (const std::string_view pattern : targets.patterns) {
    if (Matches(pattern, module).value_or(if_unreadable_match))
      claim = std::min(claim, {1, pattern});
  }
  return claim;
}

Dims LogicalShape(const Tensors& tensors, const RecogniserInput& input) {
  const StoredTensor& codes = *tensors.codes;
  if (!tensors.packed) return codes.shape;
  if (codes.dtype == DType::kU8) return input.Unpacked(codes, codes.shape.size() - 1, 2);
  Dims shape = input.ReadIntegers(*tensors.shape);
  if (shape.size() != codes.shape.size() || !CheckedByteCount(shape, 8) ||
      !std::equal(shape.begin(), shape.end() - 1, codes.shape.begin())) {
    Fail(ErrorKind::kCorrupt, input.FileOf(*tensors.shape), "{} holds {}, but {} has shape {}",
         Quoted(tensors.shape->name), FormatDims(shape), Quoted(codes.name),
         FormatDims(codes.shape));
  }
  return shape;
}

bool Fits(const Group& group, const Tensors& tensors, const Dims& shape) {
  const StoredTensor& codes = *tensors.codes;
  const bool scales_fit = tensors.scales->shape == GridFor(shape, group.block) ||
                          (group.block == kPerTensor && ElementCount(tensors.scales->shape) == 1);
  if (!scales_fit || group.floats != (IsFp8(codes.dtype) || codes.dtype == DType::kU8))
    return false;
  if (codes.dtype == DType::kI8) return true;
  if (codes.dtype != DType::kI32) return group.bits == (tensors.packed ? 4 : 8);
  return codes.shape.back() == CeilDiv(shape.back() * group.bits, 32) ||
         codes.shape.back() == CeilDiv(shape.back(), 32 / group.bits);
}

// A checkpoint does not record the classes that most targets name. So the shapes choose the group,
// and the targets only break ties.
Group ChooseGroup(std::string_view module, const Tensors& tensors, const Dims& shape,
                  const RecogniserInput& input) {
  const Config& config = input.config();
  std::vector<const std::pair<const Group, Targets>*> fitting;
  for (const auto& entry : input.Parsed<ParseGroups>()) {
    if (Fits(entry.first, tensors, shape)) fitting.push_back(&entry);
  }
  if (fitting.size() == 1) return fitting[0]->first;
  std::optional<Group> best;
  Claim best_claim;
  bool ambiguous = false;
  const auto decode_differently = [&](const Group& a, const Group& b) {
    return (tensors.packed && a.bits != b.bits) ||
           BlockFor(shape, a.block) != BlockFor(shape, b.block);
  };
  for (const auto* const entry : fitting) {
    const auto& [group, targets] = *entry;
    const Claim claim = ClaimOn(module, targets);
    if (!best || claim < best_claim) {
      best = group;
      best_claim = claim;
      ambiguous = false;
    } else if (claim == best_claim) {
      ambiguous = ambiguous || decode_differently(group, *best);
      best->symmetric = best->symmetric || group.symmetric;
      best->ordered = best->ordered && group.ordered;
    }
  }
  const auto may_outrank = [&](const auto* entry) {
    return best && ClaimOn(module, entry->second, true) < best_claim &&
           decode_differently(entry->first, *best);
  };
  if (best && !ambiguous && std::ranges::none_of(fitting, may_outrank)) return *best;
  Fail(ErrorKind::kCorrupt, input.FileOf(*tensors.codes),
       "tensor {} is {} of shape {} and its scale has shape {}, which fits {} of the config_groups "
       "in {}; {}",
       Quoted(tensors.codes->name), DTypeName(tensors.codes->dtype),
       FormatDims(tensors.codes->shape), FormatDims(tensors.scales->shape),
       best ? "several" : "none", Printable(config.path), kAsStored);
}

// Before 0.18 a word held only whole fields, which matters if their width does not divide 32.
void CheckDenseWords(const Tensors& tensors, int64_t columns, int bits,
                     const RecogniserInput& input) {
  const int64_t words = tensors.codes->shape.back();
  if (32 % bits == 0 || words != CeilDiv(columns, 32 / bits)) return;
  if (words == CeilDiv(columns * bits, 32) && input.Parsed<PacksDensely>()) return;
  FailUnsupported(input.FileOf(*tensors.codes),
                  fmt::format("tensor {} has the {}-bit packing of compressed-tensors before 0.18",
                              Quoted(tensors.codes->name), bits));
}

void SetZeros(Encoding& weight, const StoredPtr& zeros, const RecogniserInput& input) {
  weight.zeros.tensor = zeros;
  Dims shape = weight.scales->shape;
  if (zeros->dtype != DType::kI32 || weight.codes.tensor->dtype != DType::kI32 ||
      shape.size() != weight.shape.size()) {
    const bool floats = IsFloating(zeros->dtype);
    input.Expect(*zeros, shape, floats ? zeros->dtype : DType::kI8);
    return;
  }
  weight.zeros.packing = Packing::kDownColumns;
  weight.zeros.format = weight.codes.format;
  shape.end()[-2] = CeilDiv(shape.end()[-2] * weight.codes.format.bits, 32);
  input.Expect(*zeros, shape, DType::kI32);
}

// Sets how the scales are read, and returns the name of the codes' type.
std::string SetScales(Encoding& weight, const Tensors& tensors, const Group& group,
                      const RecogniserInput& input) {
  const StoredTensor& scales = *tensors.scales;
  const bool fp4 = weight.codes.table != nullptr;
  if (group.floats && (scales.dtype == DType::kU8 || scales.dtype == DType::kF8E8M0)) {
    weight.scale_kind = scales.dtype == DType::kU8 ? Encoding::Scales::kExponentOrInfinity
                                                   : Encoding::Scales::kExponentOrNan;
    weight.rounding = DType::kBF16;
    if (group.block != kMxBlock || tensors.zeros || tensors.group_index) {
      input.FailMisfit(scales, "plain groups of 32 for such scales");
    }
    return fp4 ? "mxfp4" : "mxfp8";
  }
  if (!fp4) {
    input.Expect(scales, scales.shape);
    weight.rounding = scales.dtype;
    return group.floats ? "fp8" : fmt::format("int{}", group.bits);
  }
  input.Expect(scales, scales.shape, DType::kF8E4M3);
  if (ElementCount(tensors.global_scale->shape) != 1 ||
      tensors.global_scale->dtype != DType::kF32) {
    input.FailMisfit(*tensors.global_scale, "one float32");
  }
  weight.global_scale = tensors.global_scale;
  weight.global_divides = true;
  weight.rounding = DType::kBF16;
  return "nvfp4";
}

}  // namespace

void CheckCompressedTensors(const Config& config) {
  const auto check_format = [&](const Json& holder) {
    const std::string format = Word(holder["format"]);
    if (std::ranges::count(kFormats, format) > 0) return;
    FailUnsupported(config.path, "the compressed-tensors format is " + Quoted(format));
  };
  check_format(config.json);
  for (const Json::Member& group : config.json["config_groups"].members()) {
    check_format(group.value);
  }
  if (const std::string format = Word(config.json["sparsity_config"]["format"]);
      !format.empty() && format != "dense") {
    FailUnsupported(config.path, "sparsity_config has the format " + Quoted(format));
  }
  if (!config.json["transform_config"]["config_groups"].members().empty()) {
    FailUnsupported(config.path, "the weights are rotated by a transform_config");
  }
}

std::optional<Weight> RecogniseCompressedTensors(const StoredPtr& tensor,
                                                 const RecogniserInput& input) {
  if (input.config().family != "compressed-tensors" || tensor->shape.size() < 2) {
    return std::nullopt;
  }
  const auto unpacked_name = WithoutSuffix(tensor->name, "_packed");
  const std::string_view name = unpacked_name.value_or(tensor->name);
  const bool words = tensor->dtype == DType::kI32;
  const bool holds_codes = unpacked_name ? words || tensor->dtype == DType::kU8
                                         : IsFp8(tensor->dtype) || tensor->dtype == DType::kI8;
  const auto module = WithoutSuffix(name, ".weight");
  if (!holds_codes || !module) return std::nullopt;

  Tensors tensors{.codes = tensor,
                  .scales = input.Require(*tensor, name, "_scale"),
                  .zeros = input.Find(name, "_zero_point"),
                  .group_index = input.Find(name, "_g_idx"),
                  .global_scale = input.Find(name, "_global_scale"),
                  .shape = words ? input.Require(*tensor, name, "_shape") : nullptr,
                  .packed = unpacked_name.has_value()};
  Encoding weight{
      .shape = LogicalShape(tensors, input), .codes = {tensor}, .scales = tensors.scales};
  const Group group = ChooseGroup(*module, tensors, weight.shape, input);
  if (!group.symmetric) input.Require(*tensor, name, "_zero_point");
  if (group.ordered) input.Require(*tensor, name, "_g_idx");
  if (tensor->dtype == DType::kU8 && tensors.scales->dtype == DType::kF8E4M3) {
    input.Require(*tensor, name, "_global_scale");
  }
  const bool one_scale = group.block == kPerTensor && ElementCount(tensors.scales->shape) == 1;
  weight.block = one_scale ? WholeBlock(weight.shape) : BlockFor(weight.shape, group.block);
  if (words) {
    CheckDenseWords(tensors, weight.shape.back(), group.bits, input);
    weight.codes = {tensor, Packing::kAlongRows, {group.bits, 1 << (group.bits - 1)}};
  } else if (tensors.packed) {
    weight.codes = Nibbles(tensor, kE2m1);
  }
  const std::string type = SetScales(weight, tensors, group, input);
  if (tensors.global_scale && !weight.global_scale) {
    FailUnsupported(input.FileOf(*tensor),
                    fmt::format("tensor {} is {} with a global scale", Quoted(tensor->name), type));
  }
  if (tensors.zeros) SetZeros(weight, tensors.zeros, input);
  if (tensors.group_index) SetGroupIndex(weight, tensors.group_index, 1, input);
  return MakeWeight(std::string(name),
                    fmt::format("compressed-tensors {} {}", type, BlockName(group.block)),
                    std::move(weight), {tensors.shape});
}

}  // namespace tensorhaul::quant
