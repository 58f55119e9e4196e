#include "model/fp8_modules.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "model/architecture.h"

namespace tensorhaul::model {
namespace {

// These match "." + the tensor's name.
constexpr auto kKeptByDefault = std::to_array<std::string_view>({
    // Embeddings
    "*embed*",
    "*_emb.weight",
    "*.emb.weight",
    "*.wte.weight",
    "*.wpe.weight",
    "*.shared.weight",
    "*.relative_attention_bias.weight",
    "*.codebook.weight",
    "*_token.weight",
    "*_tokens.weight",
    // Norms
    "*norm.weight",
    // Routers
    "*.gate.weight",
    "*.gate.wg.weight",
    "*router*",
    "*.shared_expert_gate.weight",
    // Output heads
    "*lm_head*",
    "*.head.weight",
    ".output.weight",
    ".score.weight",
    ".classifier.weight",
    "*predictions.decoder.weight",
    // torch's MultiheadAttention
    "*.head.attention.out_proj.weight",
    "*.multihead_attn.out_proj.weight",
    // transformers holds it in float32
    "*.indexer.weights_proj.weight",
});

using Rule = std::pair<std::string_view, std::string_view>;

// More of the same, by model type.
constexpr auto kKeptInType = std::to_array<Rule>({
    {"blip-2", "*.qformer.*"},
    {"bridgetower", "*.attn.out_proj.weight"},
    {"clvp", "*.speech_decoder_model.*.mlp.*"},
    {"ctrl", "*.w.weight"},
    {"gpt2", "*.h.*.c_*.weight"},
    {"gpt2", "*.h.*.q_attn.weight"},
    {"mask2former", "*.cross_attn.out_proj.weight"},
    {"mask2former", "*.queries_features.weight"},
    {"mt5", "*.wo.weight"},
    {"t5", "*.wo.weight"},
    {"udop", "*.wo.weight"},
    {"umt5", "*.wo.weight"},
});

// Tied heads that are not called lm_head.
constexpr auto kTiedHeads = std::to_array<Rule>({
    {"bert", "cls.predictions.decoder"},
    {"biogpt", "output_projection"},
    {"distilbert", "vocab_projector"},
    {"modernbert", "decoder"},
    {"modernbert-decoder", "decoder"},
    {"moonshine", "proj_out"},
    {"trocr", "output_projection"},
    {"whisper", "proj_out"},
    {"xlm", "pred_layer.proj"},
    {"xlnet", "lm_loss"},
});

// Their projections are of classes of their own, which transformers does not replace.
constexpr auto kOwnLinearModels = std::to_array<std::string_view>({"falcon", "ibert"});
// Their stacks of experts are transposed, and transformers has no FP8 form of those.
constexpr auto kOwnExpertsModels =
    std::to_array<std::string_view>({"gpt_oss", "llama4", "llama4_text", "openai_privacy_filter"});

void AddTypes(const Json& config, std::vector<std::string>& types) {
  types.emplace_back(ModelType(config));
  for (const Json::Member& member : config.members()) {
    if (!ModelType(member.value).empty()) AddTypes(member.value, types);
  }
}

}  // namespace

Fp8Modules::Fp8Modules(const Json& config) : kept_(kKeptByDefault.begin(), kKeptByDefault.end()) {
  AddTypes(config, types_);
  for (std::string& type : types_) type = Lowercase(type);
  for (const auto& [type, pattern] : kKeptInType) {
    if (std::ranges::count(types_, type) > 0) kept_.push_back(pattern);
  }
  if (!TypeWithOwnExperts().empty()) kept_.emplace_back("*.experts.*_proj");
}

bool Fp8Modules::IsKeptByDefault(const std::string& name) const {
  const std::string dotted = "." + name;
  const auto matches = [&](std::string_view glob) { return MatchGlob(glob, dotted).has_value(); };
  const auto is_head = [&](const Rule& rule) {
    return rule.first == types_[0] && WithoutSuffix(name, ".weight") == rule.second;
  };
  return std::ranges::any_of(kept_, matches) || std::ranges::any_of(kTiedHeads, is_head) ||
         IsPeftTensor(name);
}

std::vector<std::string> Fp8Modules::TiedHeads() const {
  std::vector<std::string> heads = {"lm_head"};
  for (const auto& [type, head] : kTiedHeads) {
    if (type == types_[0]) heads.emplace_back(head);
  }
  return heads;
}

template <typename Types>
std::string_view Fp8Modules::FindType(const Types& among) const {
  const auto found = std::ranges::find_first_of(types_, among);
  return found == types_.end() ? std::string_view() : *found;
}

std::string_view Fp8Modules::TypeWithConv1d() const {
  return HasConv1dLayers(types_[0]) ? types_[0] : std::string_view();
}

std::string_view Fp8Modules::TypeWithOwnLinear() const { return FindType(kOwnLinearModels); }

std::string_view Fp8Modules::TypeWithOwnExperts() const { return FindType(kOwnExpertsModels); }

}  // namespace tensorhaul::model
