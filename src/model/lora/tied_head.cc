#include "model/lora/tied_head.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "model/architecture.h"

namespace tensorhaul::model {
namespace {

using views::LogicalTensor;

constexpr std::string_view kHead = "lm_head.weight";
constexpr auto kGeneratingClasses =
    std::to_array<std::string_view>({"CausalLM", "LMHeadModel", "ConditionalGeneration"});
constexpr auto kOtherClassesWithHeads =
    std::to_array<std::string_view>({"MaskedLM", "PreTraining"});
// Their causal models call the head otherwise.
constexpr auto kOtherHeadNames = std::to_array<std::string_view>({"biogpt", "trocr", "whisper"});

bool EndsInOneOf(std::string_view text, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings,
                             [&](std::string_view ending) { return text.ends_with(ending); });
}

bool IsEmbedding(const LogicalTensor& tensor) {
  return tensor.shape.size() == 2 &&
         (IsTokenEmbedding(tensor.name) || EndsInComponents(tensor.name, "embeddings.weight"));
}

bool IsHead(const LogicalTensor& tensor) {
  return tensor.shape.size() == 2 && IsOutputHead(tensor.name);
}

bool TouchesHead(const AdapterTensors& adapter) {
  return std::ranges::any_of(
             adapter.modules,
             [](const auto& one) { return EndsInComponents(one.first.first, "lm_head"); }) ||
         std::ranges::any_of(adapter.replacements, [](const Replacement& one) {
           return EndsInComponents(one.tensor.name, kHead);
         });
}

// Older configs leave the key out if it is true.
bool MayTie(const Json& config) {
  return config["tie_word_embeddings"].AsBool().value_or(
      TextConfig(config)["tie_word_embeddings"].AsBool().value_or(true));
}

// The head lies beside the model that holds the embedding.
std::string NameOfHead(std::string_view embedding) {
  for (const std::string_view inner : {"model.embed_tokens.weight", "transformer.wte.weight"}) {
    if (!EndsInComponents(embedding, inner)) continue;
    return std::string(embedding.substr(0, embedding.size() - inner.size())).append(kHead);
  }
  return std::string(kHead);
}

}  // namespace

bool HasRowPerToken(const LogicalTensor& tensor) { return IsEmbedding(tensor) || IsHead(tensor); }

LogicalTensor* TiedHead::PartnerOf(const LogicalTensor* tensor) const {
  if (tensor == embedding) return head;
  return tensor == head ? embedding : nullptr;
}

TiedHead TiedHead::Find(BaseWeights& base, const AdapterTensors& adapter, const LoraConfig& lora,
                        const Json& config) {
  if (!MayTie(config)) return {};
  if (config["is_encoder_decoder"].AsBool() == true) return {.has_other_ties = true};
  if (lora.trains_classifier()) return {};
  TiedHead tie;
  for (LogicalTensor& tensor : base.all()) {
    if (IsEmbedding(tensor) && tie.embedding == nullptr) tie.embedding = &tensor;
    if (IsHead(tensor)) tie.head = &tensor;
  }
  if (tie.embedding == nullptr || (tie.head != nullptr && !TiesHead(config))) return {};
  if (tie.head != nullptr) {
    const bool is_plain =
        EndsInComponents(tie.head->name, kHead) && tie.head->shape == tie.embedding->shape;
    return is_plain ? tie : TiedHead{.has_other_ties = true};
  }
  // The base may have been saved as another class than the one that was trained.
  const std::string_view kind =
      lora.trained_class().empty() ? Architecture(config) : lora.trained_class();
  if (!TouchesHead(adapter)) {
    if (EndsInOneOf(kind, kOtherClassesWithHeads)) return {.has_other_ties = true};
    if (!EndsInOneOf(kind, kGeneratingClasses) && !(kind.empty() && TiesHead(config))) return {};
    if (Contains(tie.embedding->name, "embeddings.word_embeddings") ||
        std::ranges::count(kOtherHeadNames, ModelType(config)) > 0) {
      return {.has_other_ties = true};
    }
  }
  LogicalTensor head = *tie.embedding;
  head.name = NameOfHead(head.name);
  return {tie.embedding, &base.Add(std::move(head)), true};
}

}  // namespace tensorhaul::model
