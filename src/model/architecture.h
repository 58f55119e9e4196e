#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dims.h"
#include "base/json.h"

// What a model's config and the customary names of transformers say about its tensors.
namespace tensorhaul::model {

struct ListedTensor {
  std::string name;
  Dims shape;
};
using Listing = std::vector<ListedTensor>;

// Whether a config.json is that of a model, and not some training script's own.
bool IsModelConfig(const Json& config);

std::string_view ModelType(const Json& config);

// The config of the language model: a part of a multimodal model's, else the whole.
const Json& TextConfig(const Json& config);

// The first class under "architectures"; empty if there is none.
std::string_view Architecture(const Json& config);

// Whether transformers surely ties the output head to the input embedding. A model's class decides
// whether it heeds `text_config`, so that alone is not enough.
bool TiesHead(const Json& config);

// Of a model whose tensors have the same names in memory as in its files, experts aside.
struct FixedNames {
  std::string_view base_prefix;  // transformers adds it to names, or takes it off, as needed.
  std::string_view embedding;    // The name of the input embedding, after that prefix.
};

// Nothing for the others, whose names transformers may change in ways that only it knows.
std::optional<FixedNames> FixedNamesOf(const Json& config);

// Whether its layers are named as Llama's are, with q_proj, down_proj and so on.
bool IsNamedLikeLlama(const Json& config);

// Whether its projections are Conv1D modules, which store a weight as [inputs, outputs].
bool HasConv1dLayers(std::string_view model_type);

// Whether `name` is `ending`, or ends in a dot and `ending`.
bool EndsInComponents(std::string_view name, std::string_view ending);

bool IsTokenEmbedding(std::string_view name);
// The weight or bias of a head that gives a logit for each token.
bool IsOutputHead(std::string_view name);
// A tensor that PEFT adds to a model.
bool IsPeftTensor(std::string_view name);

// A number among a name's components, such as 3 in "model.layers.3.mlp.weight".
struct Numbered {
  std::string_view list;    // "model.layers"
  std::string_view module;  // "model.layers.3"
  int64_t number;
};
// The first that begins at or after `from`, which is the start of a component.
std::optional<Numbered> FirstNumber(std::string_view name, size_t from = 0);

}  // namespace tensorhaul::model
