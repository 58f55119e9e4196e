#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "base/flat_map.h"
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
  // Whether it is quantized by a scheme that we do not know, but may be sound otherwise.
  bool unsupported() const {
    return quantization.problem && quantization.problem->kind() == ErrorKind::kUnsupported;
  }
};

TensorInfo Describe(const views::LogicalTensor& tensor);

}  // namespace tensorhaul::jobs

struct tensorhaul::Checkpoint::State {
  State(std::shared_ptr<const jobs::Source> opened, std::vector<views::LogicalTensor> logical);

  // Null if there is no such tensor.
  const views::LogicalTensor* Find(std::string_view name) const;

  std::shared_ptr<const jobs::Source> source;
  std::filesystem::path path;
  std::vector<views::LogicalTensor> tensors;
  std::vector<TensorInfo> infos;  // In the same order.
  FlatMap<std::string_view, size_t> positions;
};
