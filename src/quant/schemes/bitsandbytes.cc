#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

// The library ignores the table that it stores, and uses these.
constexpr CodeTable kNf4 = {-1,           -0.6961928F,  -0.52507305F,  -0.3949175F,
                            -0.28444138F, -0.18477343F, -0.091050036F, 0,
                            0.0795803F,   0.1609302F,   0.2461123F,    0.33791524F,
                            0.44070983F,  0.562617F,    0.72295684F,   1};
constexpr CodeTable kFp4 = {0,     1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5,  1.0F / 6,  0.25,
                            -0.0F, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5, -1.0F / 6, -0.25};

[[noreturn]] void FailState(const StoredTensor& stored, const Json& state, std::string_view key,
                            const RecogniserInput& input) {
  Fail(ErrorKind::kCorrupt, input.FileOf(stored), "in tensor {}, {} cannot be {}; {}",
       Quoted(stored.name), key, Printable(state[key].Dump()), kAsStored);
}

// Sets what the JSON in `stored` says.
void ApplyState(Encoding& weight, const StoredTensor& stored, const RecogniserInput& input) {
  const Json state = input.ReadJson(stored);
  const auto size = [&](std::string_view key) {
    const int64_t value = state[key].AsInt().value_or(0);
    if (value < 1 || value > INT32_MAX) FailState(stored, state, key, input);
    return value;
  };
  for (const Json::Member& item : state["shape"].members()) {
    weight.shape.push_back(item.value.AsInt().value_or(-1));
  }
  if (weight.shape.empty() || !CheckedByteCount(weight.shape, 8)) {
    FailState(stored, state, "shape", input);
  }
  weight.block = BlockFor(weight.shape, {1, size("blocksize")});
  const auto dtype = DTypeFromName(Word(state["dtype"]));
  if (!dtype || !IsScaleType(*dtype)) FailState(stored, state, "dtype", input);
  weight.rounding = *dtype;

  const StoredTensor& codes = *weight.codes.tensor;
  if (state["nested_blocksize"].is_null()) return;
  const auto offset = state["nested_offset"].AsDouble();
  if (!offset) FailState(stored, state, "nested_offset", input);
  if (Word(state["nested_dtype"]) != "float32") FailState(stored, state, "nested_dtype", input);
  weight.nested = {input.Require(codes, codes.name, ".nested_quant_map"),
                   input.Require(codes, codes.name, ".nested_absmax"), size("nested_blocksize"),
                   static_cast<float>(*offset)};
}

std::optional<Weight> RecogniseFourBits(const StoredPtr& tensor, const RecogniserInput& input) {
  const StoredPtr nf4 = input.Find(tensor->name, ".quant_state.bitsandbytes__nf4");
  const StoredPtr state = nf4 ? nf4 : input.Find(tensor->name, ".quant_state.bitsandbytes__fp4");
  if (!state) return std::nullopt;
  Encoding weight{.codes = Nibbles(tensor, nf4 ? kNf4 : kFp4),
                  .scales = input.Require(*tensor, tensor->name, ".absmax"),
                  .flat = true};
  weight.codes.high_nibble_first = true;
  ApplyState(weight, *state, input);

  const int64_t count = ElementCount(weight.shape);
  if (tensor->shape[0] != CeilDiv(count, 2 * ElementSize(tensor->dtype))) {
    input.FailMisfit(*tensor,
                     fmt::format("4 bits for each element of {}", FormatDims(weight.shape)));
  }
  const int64_t blocks = CeilDiv(count, weight.block.back());
  input.Expect(*weight.scales, {blocks}, weight.nested ? DType::kU8 : DType::kF32);
  if (const auto& nested = weight.nested) {
    input.Expect(*nested->table, {256}, DType::kF32);
    input.Expect(*nested->scales, {CeilDiv(blocks, nested->block)}, DType::kF32);
  }
  std::string scheme = fmt::format("bitsandbytes {} block {}{}", nf4 ? "nf4" : "fp4",
                                   weight.block.back(), weight.nested ? " nested" : "");
  return MakeWeight(tensor->name, std::move(scheme), std::move(weight),
                    {state, input.Find(tensor->name, ".quant_map")});
}

std::optional<Weight> RecogniseEightBits(const StoredPtr& tensor, const RecogniserInput& input) {
  const auto module = WithoutSuffix(tensor->name, ".weight");
  const StoredPtr scales = module ? input.Find(*module, ".SCB") : nullptr;
  if (!scales) return std::nullopt;
  const StoredPtr format = input.Find(*module, ".weight_format");
  if (format && input.ReadIntegers(*format) != Dims{0}) {
    FailUnsupported(input.FileOf(*format),
                    fmt::format("tensor {} names a tiled layout", Quoted(format->name)));
  }
  // Up to 0.43.0 it was a string, which the reader of the pickle puts in the metadata.
  const auto& metadata = input.catalog().metadata;
  if (const auto text = metadata.find(tensor->name + std::string(kFormatNote));
      text != metadata.end() && text->second != "row") {
    FailUnsupported(input.FileOf(*tensor), fmt::format("{} names the tiled layout {}",
                                                       Quoted(text->first), Quoted(text->second)));
  }
  input.Expect(*scales, {tensor->shape[0]}, DType::kF32);
  return MakeWeight(tensor->name, "bitsandbytes int8 per channel",
                    {.shape = tensor->shape,
                     .codes = {tensor},
                     .scales = scales,
                     .block = BlockFor(tensor->shape, kPerChannel),
                     .factor = 1.0F / 127},
                    {format});
}

}  // namespace

std::optional<Weight> RecogniseBitsAndBytes(const StoredPtr& tensor, const RecogniserInput& input) {
  if (tensor->shape.size() != 2) return std::nullopt;
  // Packed codes are one column, which may claim any dtype.
  auto weight = tensor->shape[1] == 1 ? RecogniseFourBits(tensor, input) : std::nullopt;
  if (!weight && tensor->dtype == DType::kI8) weight = RecogniseEightBits(tensor, input);
  if (weight) RestoreConv1d(*weight, input.config());
  return weight;
}

}  // namespace tensorhaul::quant
