#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>

#include "quant/recognise.h"

namespace tensorhaul::quant {

// What a recogniser may look at.
class Context {
 public:
  Context(const formats::Catalog& catalog, const Config& config, const RecogniseOptions& options);

  const Config& config() const { return config_; }
  const RecogniseOptions& options() const { return options_; }
  // The tensor named `base` + `suffix`, or null.
  formats::StoredPtr Find(std::string_view base, std::string_view suffix = {}) const;
  // For messages.
  const std::string& FileOf(const formats::StoredTensor& tensor) const;

 private:
  const formats::Catalog& catalog_;
  const Config& config_;
  const RecogniseOptions& options_;
  std::unordered_map<std::string_view, const formats::StoredPtr*> by_name_;
};

// Gives the weight whose codes are `tensor`, or nothing if that is not of its scheme. Throws if it
// is, but something does not fit.
using Recogniser = std::optional<Weight> (*)(const formats::StoredPtr& tensor,
                                             const Context& context);

// Block FP8, with scalar scales, MXFP8 and DeepSeek's FP4 experts.
std::optional<Weight> RecogniseFp8(const formats::StoredPtr& tensor, const Context& context);
// gpt-oss, in the Hugging Face and the original layout.
std::optional<Weight> RecogniseMxfp4(const formats::StoredPtr& tensor, const Context& context);

}  // namespace tensorhaul::quant
