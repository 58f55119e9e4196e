#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

using formats::StoredPtr;

// The library ignores the table that it stores, and uses these.
constexpr CodeTable kNf4 = {-1,           -0.6961928F,  -0.52507305F,  -0.3949175F,
                            -0.28444138F, -0.18477343F, -0.091050036F, 0,
                            0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                            0.44070983F,  0.562617F,    0.72295684F,   1};
constexpr CodeTable kFp4 = {0,     1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5,  1.0F / 6,  0.25,
                            -0.0F, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5, -1.0F / 6, -0.25};

[[noreturn]] void FailState(const formats::StoredTensor& stored, const Json& state,
                            std::string_view key, const Context& context) {
  Fail(ErrorKind::kCorrupt, context.FileOf(stored), "in tensor {}, {} cannot be {}; {}",
       Quoted(stored.name), key, Printable(state[key].Dump()), kAsStored);
}

// Sets what the JSON in `stored` says.
void ApplyState(Description& weight, const formats::StoredTensor& stored, const Context& context) {
  const Json state = context.ReadJson(stored);
  const auto size = [&](std::string_view key) {
    const int64_t value = state[key].AsInt().value_or(0);
    if (value < 1 || value > INT32_MAX) FailState(stored, state, key, context);
    return value;
  };
  for (const Json::Member& item : state["shape"].members()) {
    weight.shape.push_back(item.value.AsInt().value_or(-1));
  }
  if (weight.shape.empty() || !CheckedByteCount(weight.shape, 8)) {
    FailState(stored, state, "shape", context);
  }
  weight.block = BlockFor(weight.shape, {1, size("blocksize")});
  const auto dtype = DTypeFromName(Word(state["dtype"]));
  if (!dtype || !IsScaleType(*dtype)) FailState(stored, state, "dtype", context);
  weight.rounding = *dtype;

  const formats::StoredTensor& codes = *weight.codes.tensor;
  if (state["nested_blocksize"].is_null()) return;
  const auto offset = state["nested_offset"].AsDouble();
  if (!offset) FailState(stored, state, "nested_offset", context);
  if (Word(state["nested_dtype"]) != "float32") FailState(stored, state, "nested_dtype", context);
  weight.nested = {context.Require(codes, codes.name, ".nested_quant_map"),
                   context.Require(codes, codes.name, ".nested_absmax"), size("nested_blocksize"),
                   static_cast<float>(*offset)};
}

std::optional<Weight> RecogniseFourBits(const StoredPtr& tensor, const Context& context) {
  const StoredPtr nf4 = context.Find(tensor->name, ".quant_state.bitsandbytes__nf4");
  const StoredPtr state = nf4 ? nf4 : context.Find(tensor->name, ".quant_state.bitsandbytes__fp4");
  if (!state) return std::nullopt;
  Description weight{.codes = Nibbles(tensor, nf4 ? kNf4 : kFp4),
                     .scales = context.Require(*tensor, tensor->name, ".absmax"),
                     .flat = true};
  weight.codes.high_nibble_first = true;
  ApplyState(weight, *state, context);

  const int64_t count = ElementCount(weight.shape);
  if (tensor->shape[0] != CeilDiv(count, 2 * ElementSize(tensor->dtype))) {
    context.FailMisfit(*tensor,
                       fmt::format("4 bits for each element of {}", FormatDims(weight.shape)));
  }
  const int64_t blocks = CeilDiv(count, weight.block.back());
  context.Expect(*weight.scales, {blocks}, weight.nested ? DType::kU8 : DType::kF32);
  if (const auto& nested = weight.nested) {
    context.Expect(*nested->table, {256}, DType::kF32);
    context.Expect(*nested->scales, {CeilDiv(blocks, nested->block)}, DType::kF32);
  }
  std::string scheme = fmt::format("bitsandbytes {} block {}{}", nf4 ? "nf4" : "fp4",
                                   weight.block.back(), weight.nested ? " nested" : "");
  return MakeWeight(tensor->name, std::move(scheme), std::move(weight),
                    {state, context.Find(tensor->name, ".quant_map")});
}

std::optional<Weight> RecogniseEightBits(const StoredPtr& tensor, const Context& context) {
  const auto module = WithoutSuffix(tensor->name, ".weight");
  const StoredPtr scales = module ? context.Find(*module, ".SCB") : nullptr;
  if (!scales) return std::nullopt;
  const StoredPtr format = context.Find(*module, ".weight_format");
  if (format && context.ReadIntegers(*format) != Dims{0}) {
    FailUnsupported(context.FileOf(*format),
                    fmt::format("tensor {} names a tiled layout", Quoted(format->name)));
  }
  // Up to 0.43.0 it was a string, which the reader of the pickle puts in the metadata.
  const auto& metadata = context.catalog().metadata;
  if (const auto text = metadata.find(tensor->name + std::string(formats::kFormatNote));
      text != metadata.end() && text->second != "row") {
    FailUnsupported(
        context.FileOf(*tensor),
        fmt::format("{} names the tiled layout {}", Quoted(text->first), Quoted(text->second)));
  }
  context.Expect(*scales, {tensor->shape[0]}, DType::kF32);
  return MakeWeight(tensor->name, "bitsandbytes int8 per channel",
                    {.shape = tensor->shape,
                     .codes = {tensor},
                     .scales = scales,
                     .block = BlockFor(tensor->shape, kPerChannel),
                     .factor = 1.0F / 127},
                    {format});
}

}  // namespace

std::optional<Weight> RecogniseBitsAndBytes(const StoredPtr& tensor, const Context& context) {
  if (tensor->shape.size() != 2) return std::nullopt;
  // Packed codes are one column, which may claim any dtype.
  auto weight = tensor->shape[1] == 1 ? RecogniseFourBits(tensor, context) : std::nullopt;
  if (!weight && tensor->dtype == DType::kI8) weight = RecogniseEightBits(tensor, context);
  if (weight) RestoreConv1d(*weight, context.config());
  return weight;
}

}  // namespace tensorhaul::quant
