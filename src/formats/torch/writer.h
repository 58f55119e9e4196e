#pragma once

#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "catalog/file_layout.h"
#include "formats/containers/zip/writer.h"
#include "tensorhaul/value.h"

namespace tensorhaul::formats::torch {

// Finds the spec behind each tensor name of a tree. Tied names lead to one spec.
using SpecIndex = std::unordered_map<std::string, size_t>;

// The records of a torch.save of `tree`. Each tensor has a row-major storage of its own.
std::vector<zip::NewRecord> ArchiveRecords(const Value& tree, std::span<const TensorSpec> specs,
                                           const SpecIndex& index);

// The bare pickle of a tree that holds no tensor.
std::string PickleOf(const Value& tree);

Layout LayOutFile(const Value& tree, std::span<const TensorSpec> specs, const SpecIndex& index,
                  const std::map<std::string, std::string>& metadata);

// The classes and functions that `tree` names and torch.load(weights_only=True) refuses.
std::vector<std::string> GlobalsBeyondWeightsOnly(const Value& tree);

}  // namespace tensorhaul::formats::torch
