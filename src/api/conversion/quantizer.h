#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "api/opened_checkpoint.h"
#include "api/output/output_spec.h"
#include "kernels/kernels.h"
#include "tensorhaul/convert.h"
#include "views/block_cuts.h"

namespace tensorhaul::api {

// What `quantize` does to a conversion: which weights become block FP8, what the config says of
// that, and what it cost. It must outlive the writing of what it adds.
class Quantizer {
 public:
  // Chooses among the output's tensors. Throws if a pattern matches nothing, or none is chosen.
  Quantizer(std::span<const views::LogicalTensor> tensors, const OpenedCheckpoint& source,
            const ConvertOptions& options, std::vector<std::string>& warnings);

  // Nothing for a tensor that was not chosen.
  std::optional<views::BlockLayout> BlockLayoutOf(const views::LogicalTensor& tensor) const;

  // Adds a tensor whose values are `dtype`, quantized if it was chosen.
  void Add(OutputSpec& output, views::LogicalTensor tensor, DType dtype, int64_t group);
  // In config.json if the output has one, else in its files' metadata.
  void AddConfig(OutputSpec& output) const;

  // Once the output is written: the worst first.
  std::vector<QuantizationError> Errors() const;

 private:
  const OpenedCheckpoint& source_;
  std::map<std::string, std::vector<kernels::Squares>> chosen_;
  std::vector<std::string> modules_left_;
  DType dtype_ = DType::kBF16;  // Of a chosen weight.
};

}  // namespace tensorhaul::api
