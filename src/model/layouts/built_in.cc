#include "model/layouts/built_in.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "model/architecture.h"
#include "model/wrappers.h"

namespace tensorhaul::model {
namespace {

using Piece = LayoutRule::Piece;
using Views = std::vector<Rearrangement>;

// What sets the architectures apart.
struct ModelFamily {
  std::string_view model_type;
  bool has_qkv_bias = false;
  bool has_qk_norms = false;
  bool has_experts = false;
};

constexpr auto kFamilies = std::to_array<ModelFamily>({
    {"llama"},
    {"mistral"},
    {.model_type = "qwen2", .has_qkv_bias = true},
    {.model_type = "qwen3", .has_qk_norms = true},
    {.model_type = "qwen3_moe", .has_qk_norms = true, .has_experts = true},
});

// Adds the rules for one layer's tensors, whose names begin with `prefix`.
class Layer {
 public:
  // With `rotates_pairs`, RoPE turns neighbouring rows of a head, and not its halves.
  Layer(LayoutTable& table, std::string prefix, bool rotates_pairs)
      : table_(table), prefix_(std::move(prefix)), rotates_pairs_(rotates_pairs) {}

  void Rename(std::string_view from, std::string_view to) { Add(from, {{Target(to)}}); }

  void AddQueriesAndKeys(std::string_view queries, std::string_view keys) {
    Add(queries, {{Target("self_attn.q_proj.weight"), "", Rotated({}, "heads")}});
    Add(keys, {{Target("self_attn.k_proj.weight"), "", Rotated({}, "kv_heads")}});
  }

  // The rows of each group of queries are followed by those of its key and its value.
  void AddGroupedQkv(std::string_view from, std::string_view kind) {
    const auto target = [&](char which) {
      return Target(fmt::format("self_attn.{}_proj.{}", which, kind));
    };
    const Views joined = {
        Rearrangement("slot kv_heads head_dim ... -> (kv_heads slot head_dim) ...")};
    Add(from,
        {{target('q'), "group", Rotated(joined, "heads")},
         {target('k'), "1", Rotated(joined, "kv_heads")},
         {target('v'), "1", joined}},
        {Rearrangement("(kv_heads slot head_dim) ... -> slot kv_heads head_dim ...")});
  }

  // All of the gate's rows come first. `mlp` is what transformers calls their module.
  void AddGateAndUp(std::string_view from, std::string_view mlp, Views views = {}) {
    Add(from,
        {{Target(fmt::format("{}.gate_proj.weight", mlp))},
         {Target(fmt::format("{}.up_proj.weight", mlp))}},
        std::move(views));
  }

  // Meta calls the gate w1, and the down projection w2.
  void AddNumberedMlp(std::string_view from, std::string_view ending, std::string_view mlp) {
    for (const auto& [number, name] : {std::pair(1, "gate"), {2, "down"}, {3, "up"}}) {
      Rename(fmt::format("{}.w{}{}", from, number, ending),
             fmt::format("{}.{}_proj.weight", mlp, name));
    }
  }

 private:
  static NamePattern Target(std::string_view name) {
    return NamePattern("model.layers.{layer}." + std::string(name));
  }

  Views Rotated(Views views, std::string_view heads) const {
    if (rotates_pairs_) {
      views.emplace_back(
          fmt::format("({0} half_head_dim 2) ... -> ({0} 2 half_head_dim) ...", heads));
    }
    return views;
  }

  void Add(std::string_view from, std::vector<Piece> to, Views views = {}) {
    table_.rules.push_back(
        {NamePattern(prefix_ + std::string(from)), std::move(to), std::move(views)});
  }

  LayoutTable& table_;
  std::string prefix_;
  bool rotates_pairs_;
};

constexpr std::string_view kExpert = "mlp.experts.{expert}";
constexpr std::string_view kExpertDown = "mlp.experts.{expert}.down_proj.weight";

void AddEnds(LayoutTable& table, const std::array<std::string_view, 3>& names,
             const std::string& rows) {
  const auto& [embedding, norm, head] = names;
  table.rules.push_back(
      {NamePattern(embedding), {{NamePattern("model.embed_tokens.weight")}}, {}, rows});
  table.rules.push_back({NamePattern(norm), {{NamePattern("model.norm.weight")}}});
  table.rules.push_back({NamePattern(head), {{NamePattern("lm_head.weight")}}, {}, rows});
}

void AddMegatronLayer(Layer layer, const ModelFamily& family) {
  layer.AddGroupedQkv("self_attention.linear_qkv.weight", "weight");
  if (family.has_qkv_bias) layer.AddGroupedQkv("self_attention.linear_qkv.bias", "bias");
  layer.Rename("self_attention.linear_proj.weight", "self_attn.o_proj.weight");
  if (family.has_qk_norms) {
    layer.Rename("self_attention.q_layernorm.weight", "self_attn.q_norm.weight");
    layer.Rename("self_attention.k_layernorm.weight", "self_attn.k_norm.weight");
  }
  layer.Rename("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight");
  layer.Rename("mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight");
  layer.AddGateAndUp("mlp.linear_fc1.weight", "mlp");
  layer.Rename("mlp.linear_fc2.weight", "mlp.down_proj.weight");
  if (!family.has_experts) return;
  // Transformer Engine cannot fuse this norm with the experts.
  layer.Rename("pre_mlp_layernorm.weight", "post_attention_layernorm.weight");
  layer.Rename("mlp.router.weight", "mlp.gate.weight");
  layer.AddGateAndUp("mlp.experts.experts.linear_fc1.weight", kExpert);
  layer.Rename("mlp.experts.experts.linear_fc2.weight", kExpertDown);
}

void AddMegatron(LayoutTable& table, const ModelFamily& family, const Json& settings) {
  AddEnds(
      table,
      {"embedding.word_embeddings.weight", "decoder.final_layernorm.weight", "output_layer.weight"},
      "vocab_size");
  // Layers that are all alike are stacked.
  for (const char* prefix : {"decoder.layers.", "decoder.layers.{layer}."}) {
    AddMegatronLayer({table, prefix, settings["rotary_interleaved"].AsBool() == true}, family);
  }
  table.drop = {"optimizer*",           "chained_*.optimizer*", "rng_state*",
                "rerun_state_machine*", "common_state*",        "*._extra_state*"};
  table.drop_if_zero = {"*.mlp.router.expert_bias"};
}

// What all versions of torchtitan share with Meta. Its Qwen3 rotates halves, under Llama's names.
Layer AddMetaNames(LayoutTable& table, const ModelFamily& family, std::string_view head) {
  AddEnds(table, {"tok_embeddings.weight", "norm.weight", head}, "");
  Layer layer(table, "layers.{layer}.", !family.has_qk_norms);
  layer.Rename("attention.wo.weight", "self_attn.o_proj.weight");
  if (family.has_qk_norms) {
    layer.Rename("attention.q_norm.weight", "self_attn.q_norm.weight");
    layer.Rename("attention.k_norm.weight", "self_attn.k_norm.weight");
  }
  layer.Rename("attention_norm.weight", "input_layernorm.weight");
  layer.Rename("ffn_norm.weight", "post_attention_layernorm.weight");
  table.drop = {"optimizer.*", "lr_scheduler.*", "train_state.*", "dataloader.*",
                "freqs_cis",   "*rope.freqs",    "rope_cache",    "*.tokens_per_expert*"};
  table.drop_if_zero = {"layers.*.expert_bias*"};
  return layer;
}

void AddSeparateProjections(LayoutTable& table, const ModelFamily& family,
                            const Json& /*settings*/) {
  Layer layer = AddMetaNames(table, family, "output.weight");
  layer.AddQueriesAndKeys("attention.wq.weight", "attention.wk.weight");
  layer.Rename("attention.wv.weight", "self_attn.v_proj.weight");
  layer.AddNumberedMlp("feed_forward", ".weight", "mlp");
  if (!family.has_experts) return;
  layer.Rename("moe.router.gate.weight", "mlp.gate.weight");
  layer.AddNumberedMlp("moe.experts", "", kExpert);
}

void AddFusedProjections(LayoutTable& table, const ModelFamily& family, const Json& /*settings*/) {
  const Views halves = {Rearrangement("2 rows columns -> (2 rows) columns")};
  Layer layer = AddMetaNames(table, family, "lm_head.weight");
  layer.AddGroupedQkv("attention.qkv_linear.wqkv.weight", "weight");
  layer.AddGateAndUp("feed_forward.w13.weight", "mlp", halves);
  layer.Rename("feed_forward.w2.weight", "mlp.down_proj.weight");
  if (!family.has_experts) return;
  layer.Rename("feed_forward.router.gate.weight", "mlp.gate.weight");
  layer.AddGateAndUp("feed_forward.routed_experts.w13.weight", kExpert, halves);
  layer.Rename("feed_forward.routed_experts.w2.weight", kExpertDown);
}

struct KnownLayout {
  std::string_view name;
  std::string_view mark;  // A glob for the tensor of the queries.
  void (*add_rules)(LayoutTable&, const ModelFamily&, const Json& settings);
  // Where a framework has no such model of its own, nothing says how its RoPE turned.
  std::array<std::string_view, kFamilies.size()> model_types;
};

constexpr std::string_view kSeparateMark = "layers.*.attention.wq.weight";

constexpr auto kKnownLayouts = std::to_array<KnownLayout>({
    {"megatron",
     "decoder.layers.*self_attention.linear_qkv.weight",
     AddMegatron,
     {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe"}},
    {"torchtitan-0.4",
     "layers.*.attention.qkv_linear.wqkv.weight",
     AddFusedProjections,
     {"llama", "mistral", "qwen3", "qwen3_moe"}},
    {"torchtitan-0.2",
     kSeparateMark,
     AddSeparateProjections,
     {"llama", "mistral", "qwen3", "qwen3_moe"}},
    {"meta", kSeparateMark, AddSeparateProjections, {"llama", "mistral"}},
    {"mistral", kSeparateMark, AddSeparateProjections, {"llama", "mistral"}},
});

}  // namespace

std::vector<std::string> LayoutNames() {
  std::vector<std::string> names = {"torchtitan"};
  for (const KnownLayout& layout : kKnownLayouts) names.emplace_back(layout.name);
  std::ranges::sort(names);
  return names;
}

std::string_view RecogniseLayout(std::span<const std::string> names, const Json& config,
                                 bool is_a_run) {
  for (const std::string& name : names) {
    if (!name.ends_with("q.weight") && !name.ends_with("qkv.weight")) continue;
    const std::string plain = Unwrapped(name);
    for (const KnownLayout& layout : kKnownLayouts) {
      if (!MatchGlob(layout.mark, plain)) continue;
      if (is_a_run || layout.mark != kSeparateMark || ModelType(config).starts_with("qwen"))
        return layout.name;
      return ModelType(config) == "mistral" ? "mistral" : "meta";
    }
  }
  return {};
}

LayoutTable BuiltInTable(std::string_view name, const Json& config, const Json& settings) {
  const KnownLayout& layout = *std::ranges::find(kKnownLayouts, name, &KnownLayout::name);
  std::vector<std::string> types(layout.model_types.begin(), layout.model_types.end());
  std::erase(types, "");
  if (std::ranges::count(types, ModelType(config)) == 0) {
    Fail(ErrorKind::kUnsupported, "",
         "the layout {} has no table for the model_type {}, only for {}; --layout (layout= in "
         "Python) takes a table of your own, or 'none' to keep the names",
         name, Quoted(ModelType(config)), QuotedList(types));
  }
  const ModelFamily& family =
      *std::ranges::find(kFamilies, ModelType(config), &ModelFamily::model_type);
  LayoutTable table{.name = std::string(name), .needs = {"*.q_proj.weight"}};
  layout.add_rules(table, family, settings);
  if (family.has_qkv_bias) table.needs.emplace_back("*.q_proj.bias");
  if (family.has_qk_norms) table.needs.emplace_back("*.q_norm.weight");
  if (family.has_experts) table.needs.emplace_back("*.experts.*");
  return table;
}

bool HasOtherRowOrder(std::string_view name, const Json& config) {
  const std::array names = {std::string(name)};
  const std::string_view layout = RecogniseLayout(names, config, true);
  return !layout.empty() && (layout != "torchtitan-0.2" || !ModelType(config).starts_with("qwen3"));
}

}  // namespace tensorhaul::model
