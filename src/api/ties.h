#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "model/architecture.h"
#include "tensorhaul/tree.h"
#include "views/logical.h"

// Tensors that share their elements.
namespace tensorhaul::api {

// Equal for two tensors that show the very same stored elements. Empty for one that has none of
// its own, or is decoded or pieced together on the way.
Dims TieKey(const views::LogicalTensor& tensor);

// Whether two tensors of one shape give the same bits when they are read as `dtype`.
bool SameValues(const views::LogicalTensor& a, const views::LogicalTensor& b, DType dtype,
                bool verify, const JobOptions& job);

// Each tensor that is the same as an earlier one, or a view of a row-major one.
std::map<std::string, Alias> FindAliases(std::span<const views::LogicalTensor> tensors);

bool IsLmHead(const views::LogicalTensor& tensor);

// The input embedding that has the shape of an output head; or null.
const views::LogicalTensor* EmbeddingShapedLike(const views::LogicalTensor& head,
                                                std::span<const views::LogicalTensor> tensors);

// The input embedding that the model of `config` may use for an output head called `head`; or null.
const views::LogicalTensor* TiedEmbedding(const Json& config, const views::LogicalTensor& head,
                                          std::span<const views::LogicalTensor> tensors);

// Makes a model's tensors and config agree, as transformers expects: a head that it surely ties and
// that equals the embedding is left out, and one that differs from it is untied in the config.
// `reference` are weights that go with the config, if there are any.
void DropOrUntieHead(std::vector<views::LogicalTensor>& tensors, Json& config,
                     const model::Listing& reference, const JobOptions& job,
                     std::vector<std::string>& warnings);

}  // namespace tensorhaul::api
