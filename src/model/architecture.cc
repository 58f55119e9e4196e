#include "model/architecture.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace tensorhaul::model {
namespace {

// tests/python/models/test_exports.py checks these, and the types below, against transformers.
constexpr auto kNamedLikeLlama = std::to_array<std::string_view>(
    {"cohere",    "cohere2",  "deepseek_v2", "deepseek_v3", "gemma",    "gemma2",    "gemma3_text",
     "glm4",      "glm4_moe", "gpt_oss",     "granite",     "llama",    "mistral",   "mixtral",
     "olmo",      "olmo2",    "olmo3",       "olmoe",       "phi",      "phi3",      "qwen2",
     "qwen2_moe", "qwen3",    "qwen3_moe",   "smollm3",     "stablelm", "starcoder2"});

constexpr std::string_view kBertEmbedding = "embeddings.word_embeddings.weight";

constexpr auto kOtherFixedNames = std::to_array<std::pair<std::string_view, FixedNames>>({
    {"bert", {"bert.", kBertEmbedding}},
    {"distilbert", {"distilbert.", kBertEmbedding}},
    {"falcon", {"transformer.", "word_embeddings.weight"}},
    {"gpt2", {"transformer.", "wte.weight"}},
    {"opt", {"model.", "decoder.embed_tokens.weight"}},
    {"roberta", {"roberta.", kBertEmbedding}},
    {"t5", {"transformer.", "shared.weight"}},
    {"whisper", {"model.", "decoder.embed_tokens.weight"}},
    {"xlm-roberta", {"roberta.", kBertEmbedding}},
});

// Their head belongs to a sub-model, which has a config of its own.
constexpr auto kHeadInSubModel = std::to_array<std::string_view>(
    {"blip-2", "instructblip", "instructblipvideo", "kosmos-2", "kosmos-2.5", "llama4", "mllama"});

// Their classes tie no head, whatever the config says.
constexpr auto kNeverTied = std::to_array<std::string_view>(
    {"audioflamingo3", "bigbird_pegasus", "blt", "cosmos3_edge", "evolla", "inkling_mm_model",
     "inkling_text", "kimi_linear", "musicflamingo", "nemotron_h", "pop2piano", "pp_formulanet",
     "qwen2_audio", "vibevoice_asr", "voxtral", "xlstm"});

constexpr auto kConv1dModels =
    std::to_array<std::string_view>({"decision_transformer", "gpt2", "imagegpt", "openai-gpt"});

constexpr auto kInputEmbeddings = std::to_array<std::string_view>(
    {"embed_tokens.weight", "embed_in.weight", "shared.weight", "tok_embeddings.weight",
     "word_embeddings.weight", "wte.weight"});

constexpr auto kOutputHeads = std::to_array<std::string_view>(
    {"lm_head.weight", "lm_head.bias", "lm_head.decoder.weight", "lm_head.decoder.bias",
     "predictions.bias", "predictions.decoder.weight", "predictions.decoder.bias",
     "embed_out.weight", "output_projection.weight", "proj_out.weight", "vocab_projector.weight"});

constexpr auto kAdapterParts = std::to_array<std::string_view>(
    {".lora_A.", ".lora_B.", ".lora_embedding_", ".lora_magnitude_vector", ".modules_to_save.",
     ".ia3_l", ".trainable_tokens_delta", ".hada_w1_", ".hada_w2_", ".lokr_w", ".oft_R.",
     ".vera_lambda_"});

template <size_t kSize>
bool EndsInAny(std::string_view name, const std::array<std::string_view, kSize>& endings) {
  return std::ranges::any_of(
      endings, [&](std::string_view ending) { return EndsInComponents(name, ending); });
}

}  // namespace

bool IsModelConfig(const Json& config) {
  return !ModelType(config).empty() || !Architecture(config).empty() ||
         config["_class_name"].AsString();
}

std::string_view ModelType(const Json& config) {
  return config["model_type"].AsString().value_or("");
}

const Json& TextConfig(const Json& config) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is a part of the caller's config.
  return config["text_config"].is_object() ? config["text_config"] : config;
}

std::string_view Architecture(const Json& config) {
  const auto& classes = config["architectures"].members();
  return classes.empty() ? "" : classes[0].value.AsString().value_or("");
}

bool TiesHead(const Json& config) {
  const bool follows_text = std::ranges::count(kHeadInSubModel, ModelType(config)) > 0;
  return (follows_text ? TextConfig(config) : config)["tie_word_embeddings"].AsBool() == true &&
         std::ranges::count(kNeverTied, ModelType(config)) == 0;
}

bool IsNamedLikeLlama(const Json& config) {
  return !config["auto_map"].is_object() &&
         std::ranges::count(kNamedLikeLlama, ModelType(config)) > 0;
}

std::optional<FixedNames> FixedNamesOf(const Json& config) {
  const std::string_view type = ModelType(config);
  // Code of the model's own may borrow a type, and name things differently.
  if (config["auto_map"].is_object()) return std::nullopt;
  if (IsNamedLikeLlama(config)) return FixedNames{"model.", "embed_tokens.weight"};
  for (const auto& [name, fixed] : kOtherFixedNames) {
    if (name == type) return fixed;
  }
  return std::nullopt;
}

bool HasConv1dLayers(std::string_view model_type) {
  return std::ranges::count(kConv1dModels, model_type) > 0;
}

bool EndsInComponents(std::string_view name, std::string_view ending) {
  return name.ends_with(ending) &&
         (name.size() == ending.size() || name[name.size() - ending.size() - 1] == '.');
}

bool IsTokenEmbedding(std::string_view name) { return EndsInAny(name, kInputEmbeddings); }

bool IsOutputHead(std::string_view name) { return EndsInAny(name, kOutputHeads); }

bool IsPeftTensor(std::string_view name) {
  return std::ranges::any_of(kAdapterParts, [&](std::string_view part) {
    return name.find(part) != std::string_view::npos;
  });
}

std::optional<Numbered> FirstNumber(std::string_view name, size_t from) {
  for (size_t at = from, dot = 0; (dot = name.find('.', at)) != std::string_view::npos;
       at = dot + 1) {
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(name.data() + at, name.data() + dot, number);
    if (error == std::errc() && end == name.data() + dot) {
      return Numbered{name.substr(0, at > 0 ? at - 1 : 0), name.substr(0, dot), number};
    }
  }
  return std::nullopt;
}

}  // namespace tensorhaul::model
