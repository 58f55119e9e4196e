// MLX packs each row into a stream of 32-bit words, and adds a bias to each scaled code.
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

// A model with mixed widths has an entry for each module.
std::unordered_map<std::string_view, const Json*> Overrides(const Config& config) {
  std::unordered_map<std::string_view, const Json*> overrides;
  for (const Json::Member& member : config.json.members()) {
    if (member.value.is_object()) overrides[member.key] = &member.value;
  }
  return overrides;
}

struct MlxSettings {
  std::string mode;
  int64_t bits;
  int64_t group_size;
};

// What an entry leaves out has MLX's default, not the value of the whole model.
MlxSettings SettingsIn(const Json& json) {
  const std::string mode = Word(json["mode"]).empty() ? "affine" : Word(json["mode"]);
  const int64_t group_size = mode == "affine" ? 64 : mode == "nvfp4" ? 16 : 32;
  return {mode, json["bits"].AsInt().value_or(mode == "mxfp8" ? 8 : 4),
          json["group_size"].AsInt().value_or(group_size)};
}

MlxSettings ModelSettings(const Config& config) { return SettingsIn(config.json); }

}  // namespace

std::optional<Weight> RecogniseMlx(const StoredPtr& tensor, const RecogniserInput& input) {
  if (tensor->dtype != DType::kU32 || input.config().family != "mlx") return std::nullopt;
  const auto module = WithoutSuffix(tensor->name, ".weight");
  if (!module || tensor->shape.size() < 2) return std::nullopt;
  const auto& overrides = input.Parsed<Overrides>();
  const auto own = overrides.find(*module);
  const auto [mode, bits, group_size] =
      own != overrides.end() ? SettingsIn(*own->second) : input.Parsed<ModelSettings>();
  const bool affine = mode == "affine" && bits >= 1 && bits <= 8;
  if ((!affine && (mode != "mxfp4" || bits != 4 || group_size != 32)) || group_size < 1) {
    FailUnsupported(input.FileOf(*tensor),
                    fmt::format("tensor {} has the MLX mode {} with {} bits in groups of {}",
                                Quoted(tensor->name), Quoted(mode), bits, group_size));
  }
  input.Forbid(*module, ".global_scale");
  Encoding weight{
      .shape = input.Unpacked(*tensor, tensor->shape.size() - 1, 32),
      .codes = {tensor, PackedInts::Packing::kAlongRows, {.bits = static_cast<int>(bits)}},
      .scales = input.Require(*tensor, *module, ".scales")};
  if (weight.shape.back() % bits != 0 || weight.shape.back() / bits % group_size != 0) {
    input.FailMisfit(*tensor, fmt::format("whole groups of {} codes of {} bits", group_size, bits));
  }
  weight.shape.back() /= bits;
  weight.block = BlockFor(weight.shape, {1, group_size});
  const std::string groups = BlockName({1, group_size});
  if (!affine) {
    input.Expect(*weight.scales, weight.grid(), DType::kU8);
    weight.codes.table = &kE2m1;
    weight.scale_kind = Encoding::Scales::kExponentOrInfinity;
    return MakeWeight(tensor->name, "mlx mxfp4 " + groups, std::move(weight));
  }
  weight.zeros = input.Require(*tensor, *module, ".biases");
  input.Expect(*weight.scales, weight.grid());
  input.Expect(*weight.zeros.tensor, weight.grid(), weight.scales->dtype);
  weight.formula = Encoding::Formula::kAddBias;
  const DType dtype = weight.rounding = weight.scales->dtype;
  Weight result =
      MakeWeight(tensor->name, fmt::format("mlx int{} {}", bits, groups), std::move(weight));
  result.dtype = dtype;
  return result;
}

}  // namespace tensorhaul::quant
