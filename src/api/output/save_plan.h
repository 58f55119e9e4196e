#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "api/output/pipeline.h"
#include "tensorhaul/internal/model_files.h"

namespace tensorhaul::api {

// The tensors that a tree names.
class GivenTensors {
 public:
  // Errors name `path`.
  explicit GivenTensors(std::string path) : path_(std::move(path)) {}

  void Add(const std::string& name, views::LogicalTensor tensor);
  // Locates their chunks too.
  void Add(std::span<const std::pair<std::string, View>> views, const JobOptions& job);
  // Whether one comes from a checkpoint that is read with its checksums.
  bool verifies() const { return verifies_; }

  struct Placed {
    views::LogicalTensor tensor;
    DType dtype;  // In the output.
  };
  // Names each of the tree's tensors by its path, and returns them in order. Throws if the format
  // cannot hold the tree, or the options do not suit it.
  std::vector<Placed> Place(Value& tree, Format format, const SaveOptions& options) const;

 private:
  std::string path_;
  std::unordered_map<std::string, views::LogicalTensor> tensors_;
  bool verifies_ = false;
};

// The plan for a tree whose tensors have been placed.
WritePlan PlanSave(const Destination& target, Value tree, std::vector<GivenTensors::Placed> tensors,
                   const SaveOptions& options, const internal::ModelFiles& model);

}  // namespace tensorhaul::api
