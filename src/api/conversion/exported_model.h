#pragma once

#include <span>
#include <string>
#include <vector>

#include "api/output/destination.h"
#include "io/store.h"
#include "model/unwrapping.h"
#include "views/logical.h"

namespace tensorhaul::api {

// Where the `written` tensors are not the model of `config`, which may be null. The arguments are
// as for ExportedModel::Check. Each finding is a sentence with no path.
std::vector<std::string> FindMisfits(std::span<const views::LogicalTensor> written,
                                     std::span<const views::LogicalTensor> dropped,
                                     const Json& config, const model::Listing& reference,
                                     bool from_mlx = false);

// The model that an output claims to be, by having its config. Only a Hugging Face folder makes
// that claim; for any other output this only looks for empty weights.
class ExportedModel {
 public:
  // If `config` is null, the one that the target holds already counts. `base` is the folder that it
  // was borrowed from, if it was. `stem` is what the output's weight files are called.
  ExportedModel(const Destination& target, const Json& config, const io::Location& base,
                std::string_view stem);

  // The weights in the base folder; empty if it has none that can be understood.
  const model::Listing& reference() const { return reference_; }

  // Takes wrappers' parts off the names of both lists, and says so.
  model::Unwrapping Unwrap(std::span<views::LogicalTensor> written,
                           std::span<views::LogicalTensor> dropped,
                           std::vector<std::string>& warnings) const;

  // Warns where the `written` tensors are not the model. The `dropped` ones are not missed.
  // `from_mlx` says that they are an MLX model's, dequantized.
  void Check(std::span<const views::LogicalTensor> written,
             std::span<const views::LogicalTensor> dropped, std::vector<std::string>& warnings,
             bool from_mlx = false) const;

 private:
  std::string path_;
  Json config_;  // Null if no claim is made.
  model::Listing reference_;
};

}  // namespace tensorhaul::api
