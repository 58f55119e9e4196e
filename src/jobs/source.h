#pragma once

#include <filesystem>
#include <vector>

#include "formats/catalog.h"
#include "quant/recognise.h"
#include "tensorhaul/checkpoint.h"
#include "views/logical.h"

namespace tensorhaul::jobs {

// A checkpoint's catalog, and what is quantized in it.
struct Source {
  formats::Catalog catalog;
  quant::Recognition quantization;
  bool verify = true;

  static Source Open(const std::filesystem::path& path, const SourceOptions& options,
                     bool keep_mxfp4_layout = false, const std::filesystem::path& config_from = {});

  // One tensor for each quantized weight, and each plain one. Throws the quantization's problem.
  std::vector<views::LogicalTensor> Dequantized() const;
  // One for each stored tensor.
  std::vector<views::LogicalTensor> AsStored() const;
  // Dequantized, or as stored if the scheme is unsupported.
  std::vector<views::LogicalTensor> Understood() const {
    return unsupported() ? AsStored() : Dequantized();
  }
  // Whether it is quantized by a scheme that we do not know, but may be sound otherwise.
  bool unsupported() const {
    return quantization.problem && quantization.problem->kind() == ErrorKind::kUnsupported;
  }
};

TensorInfo Describe(const views::LogicalTensor& tensor);

}  // namespace tensorhaul::jobs
