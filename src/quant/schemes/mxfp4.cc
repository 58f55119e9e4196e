#include "base/fail.h"
#include "base/text.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {

std::optional<Weight> RecogniseMxfp4(const StoredPtr& tensor, const RecogniserInput& input) {
  constexpr int64_t kGroup = 32;
  // Hugging Face's layout has "name_blocks", and the original has "name.blocks".
  const bool original = tensor->name.ends_with(".blocks");
  const auto base = WithoutSuffix(tensor->name, original ? ".blocks" : "_blocks");
  if (!base || tensor->dtype != DType::kU8) return std::nullopt;
  const StoredPtr scales = input.Find(*base, original ? ".scales" : "_scales");
  if (!scales) return std::nullopt;

  const Dims& stored = tensor->shape;
  if (stored.size() < 3 || stored.back() != kGroup / 2 ||
      scales->shape != Dims(stored.begin(), stored.end() - 1) ||
      (scales->dtype != DType::kU8 && scales->dtype != DType::kF8E8M0)) {
    Fail(ErrorKind::kCorrupt, input.FileOf(*scales),
         "MXFP4 needs blocks of shape [..., rows, groups, 16] and one scale byte for each group, "
         "but {} has shape {} and {} is {} of shape {}",
         Quoted(tensor->name), FormatDims(stored), Quoted(scales->name), DTypeName(scales->dtype),
         FormatDims(scales->shape));
  }
  Encoding weight{.shape = scales->shape,
                  .codes = Nibbles(tensor, kE2m1),
                  .scales = scales,
                  .scale_kind = scales->dtype == DType::kU8 ? Encoding::Scales::kExponent
                                                            : Encoding::Scales::kExponentOrNan,
                  .block = Dims(scales->shape.size(), 1)};
  weight.shape.back() *= kGroup;
  weight.block.back() = kGroup;
  const bool as_stored = input.options().keep_mxfp4_layout;
  Weight result =
      MakeWeight(as_stored ? tensor->name : std::string(*base), "mxfp4", std::move(weight));
  result.transposed = !original && !as_stored;
  return result;
}

}  // namespace tensorhaul::quant
