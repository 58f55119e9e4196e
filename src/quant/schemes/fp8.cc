#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

constexpr ScaleBlock kDefaultBlock = {128, 128};

std::optional<ScaleBlock> ConfiguredBlock(const Config& config) {
  const Json& sizes = config.json["weight_block_size"];
  // Mistral's spelling.
  const ScaleBlock own = {config.json["block_size_out"].AsInt().value_or(0),
                          config.json["block_size_in"].AsInt().value_or(0)};
  if (sizes.is_null() && std::ranges::min(own) > 0) return own;
  if (sizes.is_null()) return config.family == "mxfp8" ? std::optional(kMxBlock) : std::nullopt;
  const auto block = ParseBlock(sizes);
  if (!block) {
    Fail(ErrorKind::kCorrupt, config.path, "weight_block_size is {}, not two positive integers",
         Printable(sizes.Dump()));
  }
  return block;
}

bool HasFp4Experts(const Config& config) { return config.Word("expert_dtype") == "fp4"; }

// GPTQModel stores the reciprocal of what others store under the same name.
bool ScalesDivide(const Config& config) {
  return config.Word("weight_scale_semantics") == "inverse";
}

bool HasRowScales(const Config& config) { return config.Word("weight_scale_method") == "row"; }

StoredPtr FindScale(const StoredTensor& codes, const RecogniserInput& input) {
  if (StoredPtr scale = input.Find(codes.name, "_scale_inv")) return scale;
  const auto module = WithoutSuffix(codes.name, ".weight");
  // Beside a weight that is not quantized, these names are parameters of the model.
  if (!module || ElementSize(codes.dtype) != 1) return nullptr;
  if (StoredPtr scale = input.Find(*module, ".scale")) return scale;
  if (StoredPtr scale = input.Find(*module, ".qscale_weight")) return scale;
  return input.config().family == "fp8" ? input.Find(*module, ".weight_scale") : nullptr;
}

// Sets the block and returns the scheme's name, if the scales are one per tensor or per expert.
std::optional<std::string> FitWholeMatrices(Encoding& weight, bool per_tensor_config) {
  const Dims& grid = weight.scales->shape;
  const int64_t count = ElementCount(grid);
  const bool scalar = count == 1 && (grid.size() <= 1 || per_tensor_config);
  const bool per_expert = per_tensor_config && weight.shape.size() == 3 && !grid.empty() &&
                          grid[0] == count && count == weight.shape[0];
  if (!scalar && !per_expert) return std::nullopt;
  weight.block = WholeBlock(weight.shape);
  if (per_expert) weight.block[0] = 1;
  return "fp8 per tensor";
}

// Sets the block and returns the scheme's name. The block is never derived from the shapes, since
// that goes wrong on ragged edges.
std::string FitGrid(Encoding& weight, const RecogniserInput& input) {
  const auto configured = input.Parsed<ConfiguredBlock>();
  const auto stated = configured ? configured : input.options().block_size;
  const Dims& grid = weight.scales->shape;
  ScaleBlock block = stated.value_or(kDefaultBlock);
  // Some models keep a few MXFP8 tables among their square blocks.
  const bool exponents = weight.scale_kind != Encoding::Scales::kNumber;
  if (exponents && grid != GridFor(weight.shape, block) &&
      grid == GridFor(weight.shape, kMxBlock)) {
    block = kMxBlock;
  }
  if (grid == GridFor(weight.shape, block)) {
    weight.block = BlockFor(weight.shape, block);
    return exponents && block == kMxBlock ? "mxfp8"
                                          : fmt::format("fp8 block {}x{}", block[0], block[1]);
  }
  const bool no_blocks = !stated && input.config().family == "fp8";
  if (auto scheme = FitWholeMatrices(weight, no_blocks)) return *scheme;
  if (no_blocks && weight.shape.size() == 2 &&
      (input.Parsed<HasRowScales>() || !weight.scales->name.ends_with("_inv"))) {
    if (const auto rows = FitTensorOrRows(weight)) return "fp8 " + *rows;
  }
  Fail(ErrorKind::kCorrupt, input.FileOf(*weight.scales),
       "scale {} has shape {}, but weight {} of shape {} in blocks of {}x{} needs {}; {}",
       Quoted(weight.scales->name), FormatDims(grid), Quoted(weight.codes.tensor->name),
       FormatDims(weight.shape), block[0], block[1], FormatDims(GridFor(weight.shape, block)),
       configured ? "check weight_block_size in " + Printable(input.config().path)
                  : "give the right size with --block-size (block_size= in Python)");
}

// DeepSeek's experts: two FP4 codes to a byte, and a scale for every 32 whatever the config's
// block.
bool FitFp4(Encoding& weight, const RecogniserInput& input) {
  const bool announced =
      input.Parsed<HasFp4Experts>() || weight.codes.tensor->dtype == DType::kF4x2;
  if (!announced && weight.scale_kind == Encoding::Scales::kNumber) return false;
  weight.codes = Nibbles(weight.codes.tensor, kE2m1);
  weight.shape = input.Unpacked(*weight.codes.tensor, weight.shape.size() - 1, 2);
  weight.block = BlockFor(weight.shape, kMxBlock);
  const Dims grid = GridFor(weight.shape, kMxBlock);
  if (announced && weight.scales->shape != grid) {
    Fail(ErrorKind::kCorrupt, input.FileOf(*weight.scales),
         "scale {} has shape {}, but FP4 weight {} of shape {} needs {}",
         Quoted(weight.scales->name), FormatDims(weight.scales->shape),
         Quoted(weight.codes.tensor->name), FormatDims(weight.shape), FormatDims(grid));
  }
  return weight.scales->shape == grid;
}

}  // namespace

void CheckFp8(const Config& config) {
  const auto check = [&](const char* key, std::string_view known) {
    if (config.json[key].is_null() || config.Word(key).starts_with(known)) return;
    FailUnsupported(config.path,
                    fmt::format("the {} is {}", key, Printable(config.json[key].Dump())));
  };
  check("weight_scale_semantics", "inverse");
  check("qformat_weight", "fp8");
  if (!config.json["moe_quant_algo"].is_null()) CheckModelOpt(config);
}

std::optional<Weight> RecogniseFp8(const StoredPtr& tensor, const RecogniserInput& input) {
  const bool floats = IsFp8(tensor->dtype) || IsWideFloat(tensor->dtype);
  const bool pairs = tensor->dtype == DType::kI8 || tensor->dtype == DType::kF4x2;
  const StoredPtr scale = floats || pairs ? FindScale(*tensor, input) : nullptr;
  if (!scale) return std::nullopt;
  Encoding weight{.shape = tensor->shape, .codes = {tensor}, .scales = scale};
  if (scale->dtype == DType::kF8E8M0) {
    weight.scale_kind = Encoding::Scales::kExponentOrNan;
  } else if (scale->dtype == DType::kU8) {
    weight.scale_kind = Encoding::Scales::kExponentOrInfinity;
  }
  if (tensor->shape.empty() ||
      (weight.scale_kind == Encoding::Scales::kNumber && !IsWideFloat(scale->dtype))) {
    Fail(ErrorKind::kCorrupt, input.FileOf(*scale), "{} of type {} cannot scale {} of shape {}",
         Quoted(scale->name), DTypeName(scale->dtype), Quoted(tensor->name),
         FormatDims(tensor->shape));
  }
  if (pairs && !FitFp4(weight, input)) return std::nullopt;
  std::string scheme = pairs ? "fp4 block 1x32" : FitGrid(weight, input);
  if (!input.Parsed<ScalesDivide>()) {
    return MakeWeight(tensor->name, std::move(scheme), std::move(weight));
  }
  if (pairs) input.FailMisfit(*tensor, "FP8 codes for a scale that divides");
  weight.formula = Encoding::Formula::kDivide;
  Weight result = MakeWeight(tensor->name, "gptqmodel " + scheme, std::move(weight));
  RestoreConv1d(result, input.config());
  return result;
}

}  // namespace tensorhaul::quant
