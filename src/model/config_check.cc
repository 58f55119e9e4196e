#include "model/config_check.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <span>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::model {
namespace {

using Keys = std::span<const std::string_view>;
// The numbers in each list of layers, by the list's name.
using Stacks = std::map<std::string_view, std::set<int64_t>>;

constexpr auto kDepthKeys =
    std::to_array<std::string_view>({"num_hidden_layers", "n_layer", "n_layers", "num_layers"});
constexpr auto kEncoderDepthKeys =
    std::to_array<std::string_view>({"encoder_layers", "num_encoder_layers"});
constexpr auto kDecoderDepthKeys =
    std::to_array<std::string_view>({"decoder_layers", "num_decoder_layers"});
constexpr auto kWidthKeys = std::to_array<std::string_view>(
    {"embedding_size", "input_embedding_size", "word_embed_proj_dim", "hidden_size", "n_embd",
     "d_model", "dim"});
constexpr auto kStackNames =
    std::to_array<std::string_view>({"layers", "layer", "blocks", "block", "h"});
constexpr auto kTowerWords = std::to_array<std::string_view>({"vis", "audio", "image"});

// In these models the usual keys count something else.
constexpr auto kOtherDepth =
    std::to_array<std::string_view>({"efficientnet", "fastspeech2_conformer", "hrm_text",
                                     "longcat_flash", "mask2former", "oneformer"});
constexpr auto kOtherEmbedding =
    std::to_array<std::string_view>({"csm", "kyutai_speech_to_text", "mllama", "mllama_text_model",
                                     "moshi", "neomme", "perceiver"});

struct Size {
  std::string_view key;
  int64_t value;
};

std::optional<Size> FindSize(const Json& config, Keys keys) {
  for (const std::string_view key : keys) {
    if (const int64_t value = config[key].AsInt().value_or(0); value > 0) return Size{key, value};
  }
  return std::nullopt;
}

Stacks FindStacks(const Listing& tensors, const Json& config) {
  const PredictionLayers prediction(config);
  Stacks stacks;
  for (const ListedTensor& tensor : tensors) {
    const auto layer = FirstNumber(tensor.name);
    if (!layer || prediction.Hold(tensor.name)) continue;
    stacks[layer->list].insert(layer->number);
  }
  return stacks;
}

// Some stack must have the layers 0 to depth - 1, and no more.
void CheckDepth(const Stacks& written, const Stacks& dropped, Size depth, Findings& findings) {
  std::string finding;
  int64_t least = INT64_MAX;
  for (const auto& [name, own] : written) {
    std::set<int64_t> all = own;
    if (const auto more = dropped.find(name); more != dropped.end()) {
      all.insert(more->second.begin(), more->second.end());
    }
    const int64_t surplus = std::distance(own.lower_bound(depth.value), own.end());
    const int64_t missing = depth.value - std::distance(all.begin(), all.lower_bound(depth.value));
    if (surplus + missing == 0) return;
    if (surplus + missing >= least) continue;
    least = surplus + missing;
    int64_t first = 0;
    while (all.contains(first)) ++first;
    finding = missing > 0 ? fmt::format("{} lacks {} of those layers, from number {}", Quoted(name),
                                        missing, first)
                          : fmt::format("{} has {}, and the rest would not be loaded", Quoted(name),
                                        Counted(std::ssize(all), "layer"));
  }
  if (finding.empty()) return;
  findings.push_back(fmt::format("the config's {} is {}, but {}", depth.key, depth.value, finding));
}

void CheckLayers(const Export& tensors, const Json& config, Findings& findings) {
  const Json& text = TextConfig(config);
  const Stacks dropped = FindStacks(tensors.dropped, config);
  Stacks written = FindStacks(tensors.written, config);
  const bool has_numbers = !written.empty() || !dropped.empty();
  for (const auto& [name, numbers] : dropped) written.try_emplace(name);
  std::erase_if(written, [&](const auto& stack) {
    const auto is_called = [&](std::string_view n) { return EndsInComponents(stack.first, n); };
    const auto is_tower = [&](std::string_view word) { return Contains(stack.first, word); };
    return std::ranges::none_of(kStackNames, is_called) ||
           (&text != &config && std::ranges::any_of(kTowerWords, is_tower));
  });
  const auto check_half = [&](std::string_view half, std::optional<Size> depth) {
    Stacks own = written;
    std::erase_if(own, [&](const auto& stack) { return !Contains(stack.first, half); });
    if (depth) CheckDepth(own, dropped, *depth, findings);
  };
  const auto depth = FindSize(text, kDepthKeys);
  const auto encoder = FindSize(text, kEncoderDepthKeys);
  const auto decoder = FindSize(text, kDecoderDepthKeys);
  if (const auto any = depth ? depth : decoder; any && !has_numbers) {
    findings.push_back(fmt::format("the config's {} is {}, but no tensor is named as in a layer",
                                   any->key, any->value));
  } else if (encoder || decoder) {
    // T5 has only "num_layers" for its encoder.
    check_half("encoder", encoder || !depth || depth->key != "num_layers" ? encoder : depth);
    check_half("decoder", decoder);
  } else if (depth) {
    CheckDepth(written, dropped, *depth, findings);
  }
}

void CheckVocabulary(const Export& tensors, const Json& config, Findings& findings) {
  const Json& text = TextConfig(config);
  const int64_t vocabulary = text["vocab_size"].AsInt().value_or(0);
  const auto width = FindSize(text, kWidthKeys);
  if (vocabulary < 1 || !width || !text["padded_vocab_size"].is_null()) return;
  const Dims wanted = {vocabulary, width->value};
  const ListedTensor* embedding = nullptr;
  int64_t matrices = 0;
  for (const Listing* listing : {&tensors.written, &tensors.dropped}) {
    for (const ListedTensor& tensor : *listing) {
      if (tensor.shape.size() > 1 && std::ranges::count(tensor.shape, vocabulary) > 0) ++matrices;
      const bool is_better =
          tensor.shape == wanted || (embedding == nullptr && listing == &tensors.written);
      if (is_better && IsTokenEmbedding(tensor.name)) embedding = &tensor;
    }
  }
  const std::string_view architecture = Architecture(config);
  const bool generates = architecture.ends_with("CausalLM") || architecture.ends_with("HeadModel");
  if (embedding != nullptr && embedding->shape != wanted) {
    findings.push_back(fmt::format(
        "the config's vocab_size is {} and its {} is {}, but {} has shape {}", vocabulary,
        width->key, width->value, Quoted(embedding->name), FormatDims(embedding->shape)));
  } else if (generates && matrices == 0) {
    findings.push_back(fmt::format(
        "the config's vocab_size is {}, but there is no embedding of that size", vocabulary));
  } else if (generates && matrices == 1 && config["tie_word_embeddings"].AsBool() == false) {
    findings.emplace_back(
        "the config does not tie the output head to the embedding, but only one of them is there "
        "with that vocabulary");
  }
}

// One tensor-parallel rank's part, or a flat shard, has the layers and may have the embedding.
void CheckProjections(const Export& tensors, const Json& config, Findings& findings) {
  const int64_t width = config["hidden_size"].AsInt().value_or(0);
  const int64_t heads = config["num_attention_heads"].AsInt().value_or(0);
  if (!IsNamedLikeLlama(config) || width < 1 || heads < 1) return;
  const int64_t head_size =
      config["v_head_dim"].AsInt().value_or(config["head_dim"].AsInt().value_or(0));
  // Zero stands for a size that the config does not state.
  const std::array<std::pair<std::string_view, Dims>, 6> expected = {{
      {"self_attn.q_proj.weight", {0, width}},
      {"self_attn.o_proj.weight", {width, CheckedByteCount({heads, head_size}, 1).value_or(0)}},
      {"mlp.up_proj.weight", {config["intermediate_size"].AsInt().value_or(0), width}},
      {"mlp.down_proj.weight", {width, config["intermediate_size"].AsInt().value_or(0)}},
      {"mlp.gate.weight",
       {config["num_local_experts"].AsInt().value_or(config["num_experts"].AsInt().value_or(0)),
        width}},
      {"mlp.experts.0.up_proj.weight",
       {config["moe_intermediate_size"].AsInt().value_or(0), width}},
  }};
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == 0 || size == wanted; };
  std::vector<std::string> misshapen;
  std::map<int64_t, bool> has_matrix;
  for (const Listing* listing : {&tensors.written, &tensors.dropped}) {
    for (const ListedTensor& tensor : *listing) {
      if (const auto layer = FirstNumber(tensor.name); layer && layer->list.ends_with("layers")) {
        has_matrix[layer->number] |= tensor.shape.size() > 1;
      }
      for (const auto& [ending, shape] : expected) {
        if (listing == &tensors.written && EndsInComponents(tensor.name, ending) &&
            !std::ranges::equal(tensor.shape, shape, fits)) {
          misshapen.push_back(tensor.name);
        }
      }
    }
  }
  const auto empty = std::ranges::find_if(has_matrix, [](const auto& one) { return !one.second; });
  if (!misshapen.empty()) {
    findings.push_back("these weights do not have the sizes that the config states: " +
                       QuotedList(misshapen, 4));
  } else if (empty != has_matrix.end()) {
    findings.push_back(fmt::format("layer {} has no matrices", empty->first));
  }
}

// A run that saved only what it trained has all layers, but not all of each.
void CheckPartsOfLayers(const Export& tensors, const Json& config, Findings& findings) {
  constexpr auto kPlainTypes =
      std::to_array<std::string_view>({"llama", "mistral", "qwen2", "qwen3"});
  constexpr auto kParts = std::to_array<std::string_view>(
      {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
       "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm",
       "post_attention_layernorm"});
  if (!IsNamedLikeLlama(config) || std::ranges::count(kPlainTypes, ModelType(config)) == 0) return;
  std::set<std::string_view> names;
  std::set<std::string_view> layers;
  for (const Listing* listing : {&tensors.written, &tensors.dropped}) {
    for (const ListedTensor& tensor : *listing) {
      names.insert(tensor.name);
      const auto layer = FirstNumber(tensor.name);
      if (layer && (layer->list == "model.layers" || layer->list == "layers"))
        layers.insert(layer->module);
    }
  }
  std::vector<std::string> missing;
  const bool has_biases =
      ModelType(config) == "qwen2" ||
      (ModelType(config) != "mistral" && config["attention_bias"].AsBool() == true);
  for (const std::string_view layer : layers) {
    if (std::string name = fmt::format("{}.self_attn.q_proj.bias", layer);
        has_biases && !names.contains(name))
      missing.push_back(std::move(name));
    for (const std::string_view part : kParts) {
      if (std::string name = fmt::format("{}.{}.weight", layer, part); !names.contains(name))
        missing.push_back(std::move(name));
    }
  }
  if (!missing.empty()) findings.push_back("it lacks " + QuotedList(missing, 4));
}

void CheckExperts(const Export& tensors, const Json& config, Findings& findings) {
  constexpr auto kCountKeys =
      std::to_array<std::string_view>({"num_local_experts", "num_experts", "n_routed_experts"});
  constexpr std::string_view kExperts = ".experts.";
  const auto count = FindSize(config, kCountKeys);
  if (!count) return;
  // By what comes before and after the number.
  std::map<std::pair<std::string_view, std::string_view>, std::set<int64_t>> numbers;
  for (const Listing* listing : {&tensors.written, &tensors.dropped}) {
    for (const ListedTensor& tensor : *listing) {
      const std::string_view name = tensor.name;
      const size_t at = name.find(kExperts);
      const auto expert = at == std::string_view::npos ? std::nullopt : FirstNumber(name, at + 1);
      if (!expert || !expert->list.ends_with(".experts") || !name.ends_with(".weight")) continue;
      numbers[{expert->list, name.substr(expert->module.size())}].insert(expert->number);
    }
  }
  for (const auto& [around, present] : numbers) {
    int64_t first = 0;
    while (present.contains(first)) ++first;
    if (first >= count->value) continue;
    findings.push_back(
        fmt::format("the config's {} is {}, but it lacks {}", count->key, count->value,
                    Quoted(fmt::format("{}.{}{}", around.first, first, around.second))));
    return;
  }
}

// The key under which a training script saved the state dict, if the names still start with it.
std::string_view LeftoverKey(const Listing& tensors, const Json& config) {
  for (const ListedTensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    const std::string_view first = name.substr(0, name.find('.'));
    if (first != name && (first.ends_with("state_dict") || first == "model_state")) return first;
    if (name == "model.lm_head.weight" && ModelType(config) != "shieldgemma2") return first;
  }
  return "";
}

// One name shows whether all have a prefix too many, or are another framework's.
void CheckNaming(const Export& tensors, const Json& config, Findings& findings) {
  if (const std::string_view key = LeftoverKey(tensors.written, config); !key.empty()) {
    findings.push_back(fmt::format(
        "its names start with {0}, which is no part of the model's; --select {0} takes it off",
        Quoted(key)));
    return;
  }
  const auto fixed = FixedNamesOf(config);
  if (!fixed || config["vocab_size"].is_null()) return;
  const std::string full = fmt::format("{}{}", fixed->base_prefix, fixed->embedding);
  const auto is_expected = [&](const ListedTensor& tensor) {
    // A writer that stores tied tensors once may have kept another of T5's names.
    return tensor.name == full || tensor.name == fixed->embedding ||
           (ModelType(config) == "t5" && tensor.name == "decoder.embed_tokens.weight");
  };
  if (std::ranges::any_of(tensors.written, is_expected) ||
      std::ranges::any_of(tensors.dropped, is_expected)) {
    return;
  }
  const auto other = std::ranges::find_if(tensors.written, IsTokenEmbedding, &ListedTensor::name);
  findings.push_back(fmt::format(
      "a {} model calls its embedding {}, {}; --select or --rename changes names",
      ModelType(config), Quoted(full),
      other == tensors.written.end() ? "which is missing" : "not " + Quoted(other->name)));
}

}  // namespace

Findings CompareWithConfig(const Export& tensors, const Json& config) {
  Findings findings;
  const std::string_view type = ModelType(config);
  CheckNaming(tensors, config, findings);
  if (std::ranges::count(kOtherDepth, type) == 0) CheckLayers(tensors, config, findings);
  if (std::ranges::count(kOtherEmbedding, type) == 0) CheckVocabulary(tensors, config, findings);
  if (findings.empty()) CheckProjections(tensors, config, findings);
  if (findings.empty()) CheckPartsOfLayers(tensors, config, findings);
  if (findings.empty()) CheckExperts(tensors, config, findings);
  return findings;
}

PredictionLayers::PredictionLayers(const Json& config) {
  const Json& text = TextConfig(config);
  if (const auto depth = FindSize(text, kDepthKeys)) {
    first_ = depth->value;
    count_ = text["num_nextn_predict_layers"].AsInt().value_or(0);
  }
}

bool PredictionLayers::Hold(std::string_view name) const {
  if (name.starts_with("mtp") || Contains(name, ".mtp")) return true;
  const auto layer = count_ > 0 ? FirstNumber(name) : std::nullopt;
  return layer && layer->number >= first_ && layer->number - first_ < count_;
}

}  // namespace tensorhaul::model
