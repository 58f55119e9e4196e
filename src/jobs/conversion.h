#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "jobs/quantizer.h"
#include "jobs/source.h"
#include "jobs/target.h"
#include "tensorhaul/convert.h"
#include "views/blocks.h"
#include "views/naming.h"

namespace tensorhaul::jobs {

// What Convert's options make of a source: the tensors, config and side files of the output.
// Nothing is read or written here. The source and the options must outlive it.
class Conversion {
 public:
  Conversion(const Source& source, const ConvertOptions& options);

  // `with_config` says that the output is a folder, which can hold config.json and side files.
  Contents MakeContents(Format format, bool with_config);

  const std::vector<std::string>& warnings() const { return warnings_; }

  // After MakeContents: the tensor that the outputs with this group number hold.
  const views::LogicalTensor& TensorOfGroup(int64_t group) const { return tensors_.at(group - 1); }
  // How the outputs of a tensor that is written quantized are laid out, if that is known.
  std::optional<views::BlockLayout> BlockLayoutOf(const views::LogicalTensor& tensor) const;
  // Once the contents are written, which this must outlive.
  std::vector<QuantizationError> QuantizationErrors() const {
    return quantizer_ ? quantizer_->Errors() : std::vector<QuantizationError>();
  }

 private:
  void ChooseTensors();
  void AddAsStored(Contents& contents, const views::LogicalTensor& tensor, int64_t group) const;
  void AddTensors(Contents& contents);
  void AddConfig(Contents& contents, bool with_config) const;
  void AddSideFiles(Contents& contents);

  const Source& source_;
  const ConvertOptions& options_;
  views::Renamer renamer_;
  bool dequantize_;
  std::unordered_map<const formats::StoredTensor*, const quant::Weight*> weights_;  // By codes.
  std::vector<views::LogicalTensor> tensors_;
  std::vector<std::string> warnings_;
  std::optional<Quantizer> quantizer_;
};

}  // namespace tensorhaul::jobs
