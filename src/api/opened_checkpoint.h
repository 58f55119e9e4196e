#pragma once

#include <vector>

#include "catalog/catalog.h"
#include "quant/recognise.h"
#include "tensorhaul/checkpoint.h"
#include "tensorhaul/value.h"
#include "views/logical.h"

namespace tensorhaul::api {

// A checkpoint's catalog, and what is quantized in it.
struct OpenedCheckpoint {
  Catalog catalog{};
  quant::Recognition quantization{};
  SourceOptions options{};
  // If set, these views stand for the checkpoint, and the catalog lists what they read.
  std::optional<std::vector<views::LogicalTensor>> composed{};
  bool checks_begun = false;  // As for exec::IntegrityCheck.
  bool is_merged = false;     // The views are those of a LoRA's merge.

  static OpenedCheckpoint Open(const io::Location& path, const SourceOptions& options,
                               const JobOptions& job, bool keep_mxfp4_layout = false,
                               const io::Location& config_from = {});

  // Throws if one of the tensors holds codes, which would lose their config.
  static OpenedCheckpoint OfViews(std::vector<views::LogicalTensor> tensors,
                                  const OpenedCheckpoint& first_source);
  // Takes the config and the side files of a model's folder, as Open does.
  void TakeConfigFrom(const io::Location& folder);

  // One tensor for each quantized weight, and each plain one. Reading a weight that was refused
  // fails. Throws the quantization's problem, or the first refusal if there is nothing else to
  // read.
  std::vector<views::LogicalTensor> Dequantized() const;
  // One for each stored tensor.
  std::vector<views::LogicalTensor> AsStored() const;
  // Dequantized, but as stored where a weight was refused or the scheme is unsupported.
  std::vector<views::LogicalTensor> Understood() const;
  // What Understood leaves as stored and why, in one message; empty if nothing. With `only_damage`,
  // a layout that we merely do not know does not count.
  std::string WhatStaysStored(bool only_damage = false) const;
  // The catalog's tree, which must exist, with a tensor in place of each quantized subclass.
  Value DequantizedTree() const;
  // Whether it is quantized by a scheme that we do not know, but may be sound otherwise.
  bool unsupported() const {
    return quantization.problem && quantization.problem->kind() == ErrorKind::kUnsupported;
  }
};

TensorInfo Describe(const views::LogicalTensor& tensor);

}  // namespace tensorhaul::api
