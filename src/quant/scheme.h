#pragma once

#include <any>
#include <array>
#include <bitset>
#include <exception>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "base/flat_map.h"
#include "quant/recognise.h"

namespace tensorhaul::quant {

// What a recogniser may look at.
class RecogniserInput {
 public:
  RecogniserInput(const Catalog& catalog, const Config& config, const RecogniseOptions& options);

  const Catalog& catalog() const { return catalog_; }
  const Config& config() const { return config_; }
  const RecogniseOptions& options() const { return options_; }
  // What `kRead` makes of the config, worked out only once. A config may list every module, so
  // reading it for each weight would be quadratic.
  template <auto kRead>
  const auto& Parsed() const {
    static char tag = 0;
    std::any& value = parsed_[&tag];
    try {
      if (!value.has_value()) value = kRead(config_);
    } catch (const Error&) {
      value = std::current_exception();
    }
    if (const auto* failure = std::any_cast<std::exception_ptr>(&value)) {
      std::rethrow_exception(*failure);
    }
    return std::any_cast<const decltype(kRead(config_))&>(value);
  }
  // The tensor named `base` + `suffix`, or null.
  StoredPtr Find(std::string_view base, std::string_view suffix = {}) const;
  // ComfyUI's list of layers, by their names.
  const std::unordered_map<std::string_view, const Json*>& comfy_layers() const {
    return comfy_layers_;
  }
  // For messages.
  const std::string& FileOf(const StoredTensor& tensor) const;

  // The rest throw kCorrupt where a tensor is not what its weight needs.

  // Finds a tensor that `codes` cannot do without.
  StoredPtr Require(const StoredTensor& codes, std::string_view base,
                    std::string_view suffix) const;
  // With no `dtype`, any that IsScaleType will do.
  void Expect(const StoredTensor& tensor, const Dims& shape, std::optional<DType> dtype = {}) const;
  [[noreturn]] void FailMisfit(const StoredTensor& tensor, std::string_view needed) const;
  // The shape of `codes`, with one dimension multiplied.
  Dims Unpacked(const StoredTensor& codes, size_t axis, int64_t per_element) const;
  // Some schemes keep a weight's shape in a small tensor, not in the header.
  Dims ReadIntegers(const StoredTensor& tensor) const;
  Json ReadJson(const StoredTensor& tensor) const;
  // Throws kUnsupported if `base` + `suffix` is a tensor.
  void Forbid(std::string_view base, std::string_view suffix) const;

 private:
  std::string ReadVector(const StoredTensor& tensor) const;

  const Catalog& catalog_;
  const Config& config_;
  const RecogniseOptions& options_;
  FlatMap<std::string_view, const StoredPtr*> by_name_;
  // The endings of all names. Most lookups are for endings that no tensor has.
  std::bitset<1 << 16> endings_;
  Json comfy_;
  std::unordered_map<std::string_view, const Json*> comfy_layers_;
  mutable std::string probe_;  // Spares Find an allocation.
  mutable std::unordered_map<const void*, std::any> parsed_;
};

inline constexpr std::string_view kAsStored =
    "in Python, dequantize=False reads the tensors as stored";

// Refuses a layout by name.
[[noreturn]] void FailUnsupported(const std::string& path, const std::string& what);

// The rows and columns under one scale.
using ScaleBlock = std::array<int64_t, 2>;
inline constexpr int64_t kWhole = -1;
inline constexpr ScaleBlock kPerTensor = {kWhole, kWhole};
inline constexpr ScaleBlock kPerChannel = {1, kWhole};
inline constexpr ScaleBlock kMxBlock = {1, 32};

// Nothing unless `sizes` is a list of two positive integers.
std::optional<ScaleBlock> ParseBlock(const Json& sizes);

// The elements under one scale, for each dimension. A vector counts as one row.
Dims BlockFor(const Dims& shape, const ScaleBlock& block);
Dims GridFor(const Dims& shape, const ScaleBlock& block);
// The same for one scale over all dimensions.
Dims WholeBlock(const Dims& shape);
// "per channel", "group 128" or "block 128x128".
std::string BlockName(const ScaleBlock& block);

// float16, bfloat16 or float32.
bool IsScaleType(DType dtype);
// Sets the block if the scales are one for the tensor or one for each row, and returns its name.
std::optional<std::string> FitTensorOrRows(Encoding& weight);
// The tensor with its last two dimensions swapped. No data moves.
StoredPtr Transposed(const StoredPtr& tensor);
// Two codes to a byte along the last dimension. `table` must live for ever.
PackedInts Nibbles(StoredPtr tensor, const CodeTable& table);
// Checks and adds the index, once the encoding has its shape and block.
void SetGroupIndex(Encoding& weight, StoredPtr index, size_t axis, const RecogniserInput& input);
// `others` travel with the weight, though decoding does not read them. Null ones are left out.
Weight MakeWeight(std::string name, std::string scheme, Encoding encoding,
                  std::initializer_list<StoredPtr> others = {});

// For the packages that replace a Conv1D module by a linear one: turns the weight back.
void RestoreConv1d(Weight& weight, const Config& config);

// Gives the weight whose codes are `tensor`, or nothing if that is not of its scheme. Throws if it
// is, but something does not fit.
using Recogniser = std::optional<Weight> (*)(const StoredPtr& tensor, const RecogniserInput& input);

// Block FP8, with scalar scales, MXFP8 and DeepSeek's FP4 experts.
std::optional<Weight> RecogniseFp8(const StoredPtr& tensor, const RecogniserInput& input);
// gpt-oss, in the Hugging Face and the original layout.
std::optional<Weight> RecogniseMxfp4(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseBitsAndBytes(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseComfy(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseCompressedTensors(const StoredPtr& tensor,
                                                 const RecogniserInput& input);
std::optional<Weight> RecogniseFbgemm(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseGptqOrAwq(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseModelOpt(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseMlx(const StoredPtr& tensor, const RecogniserInput& input);
std::optional<Weight> RecogniseQuark(const StoredPtr& tensor, const RecogniserInput& input);
// FP8 or int8 with a `weight_scale`, and no config that says more.
std::optional<Weight> RecogniseBareScale(const StoredPtr& tensor, const RecogniserInput& input);

// These refuse, once for each checkpoint, the layouts that the recognisers would misread.
void CheckAwq(const Config& config);
void CheckComfy(const RecogniserInput& input);
void CheckCompressedTensors(const Config& config);
void CheckFp8(const Config& config);
void CheckGptq(const Config& config);
void CheckModelOpt(const Config& config);
void CheckQuark(const Config& config);

}  // namespace tensorhaul::quant
