#include "quant/keys.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "quant/scheme.h"

namespace tensorhaul::quant {
namespace {

// The keys of one object of a config. Each list has spaces between its words.
struct Keys {
  std::string_view name;  // A family, or a name that `parts` uses.
  // A recogniser reads these, and refuses the values that it does not know.
  std::string_view applied{};
  // These are about activations, kernels or calibration, or repeat what the tensors show.
  std::string_view harmless{};
  // If one of these is set, the scaled codes are not the model's weights.
  std::string_view refused{};
  // "key=row" for an object inside, and "key*=row" for a map or list of them. The key "*" stands
  // for any other whose value is an object.
  std::string_view parts{};
  std::string_view also{};  // Another row, whose keys count too.
};

constexpr auto kKeys = std::to_array<Keys>({
    {.name = "any",
     .applied = "quant_method expert_dtype",
     .harmless = "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules "
                 "dequantize"},
    {.name = "fp8",
     .applied = "weight_block_size weight_scale_semantics weight_scale_method moe_quant_algo "
                "qformat_weight block_size_out block_size_in",
     .harmless = "fmt scale_fmt activation_scheme act_block_size weight_per_tensor act_per_tensor "
                 "kv_cache_scheme moe_quant_format qscheme_act qscheme_weight qdynamic_act "
                 "packed_modules_mapping bits format checkpoint_format desc_act",
     .parts = "export=export",
     .also = "modelopt gptqmodel auto-round"},
    {.name = "mxfp8", .also = "fp8"},
    {.name = "mxfp4"},
    {.name = "fbgemm_fp8", .harmless = "activation_scale_ub"},
    {.name = "bitsandbytes",
     .harmless = "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit llm_int8_threshold "
                 "llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight "
                 "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype "
                 "bnb_4bit_quant_storage bits format checkpoint_format block_size "
                 "compress_statistics group_size desc_act",
     .also = "gptqmodel"},

    {.name = "gptq",
     .applied = "bits w_bit group_size q_group_size desc_act checkpoint_format format "
                "is_marlin_format version backend",
     .harmless = "sym zero_point damp_percent damp_auto_increment true_sequential static_groups "
                 "act_group_aware mse tokenizer dataset model_seqlen batch_size pad_token_id "
                 "max_input_length cache_block_outputs block_name_to_quantize "
                 "module_name_preceding_first_block modules_in_block_to_quantize use_cuda_fp16 "
                 "use_exllama disable_exllama exllama_config model_name_or_path "
                 "model_file_base_name do_fuse fuse_max_seq_len modules_to_fuse",
     .also = "gptqmodel auto-round"},
    {.name = "awq", .applied = "pack_method zero_point", .parts = "export=export", .also = "gptq"},
    {.name = "gptqmodel",
     .harmless = "method lm_head pack_dtype meta",
     .refused = "rotation",
     .parts = "dynamic*=override"},
    {.name = "auto-round",
     .applied = "packing_format data_type act_bits",
     .harmless =
         "autoround_version provider iters lr minmax_lr nsamples seqlen amp batch_size "
         "dataset train_bs gradient_accumulate_steps low_gpu_mem_usage scale_dtype "
         "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input "
         "enable_alg_ext quant_block_list to_quant_block_names block_name_to_quantize "
         "regex_config ignore_layers supported_types act_data_type act_group_size act_sym "
         "act_dynamic static_kv_dtype static_kv_granularity static_attention_dtype "
         "static_attention_granularity super_bits super_group_size sym",
     .refused = "rotation_config rotation_configs spinquant_config hadamard_config",
     .parts = "extra_config*=override"},
    // What GPTQModel and AutoRound say of single modules.
    {.name = "override",
     .applied = "bits group_size",
     .harmless = "desc_act pack_dtype mse damp_percent damp_auto_increment static_groups "
                 "true_sequential act_group_aware fallback",
     .also = "auto-round"},

    {.name = "compressed-tensors",
     .applied = "format version sparsity_config transform_config",
     .harmless =
         "kv_cache_scheme quantization_status global_compression_ratio run_compressed provider",
     .parts = "config_groups*=group"},
    {.name = "group",
     .applied = "targets format",
     .harmless = "input_activations output_activations",
     .parts = "weights=weights"},
    {.name = "weights",
     .applied = "num_bits type symmetric group_size strategy block_structure actorder",
     .harmless = "dynamic observer observer_kwargs scale_dtype zp_dtype"},

    {.name = "modelopt",
     .applied = "quant_algo group_size moe_quant_algo",
     .harmless = "producer config_groups kv_cache_quant_algo kv_cache_scheme "
                 "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported "
                 "has_zero_point pre_quant_scale weight_block_size activation_scheme",
     .parts = "quantization=modelopt quantized_layers*=modelopt"},

    {.name = "mlx", .applied = "bits group_size mode global_scale", .parts = "*=mlx"},
    // Each tensor describes itself.
    {.name = "torchao",
     .harmless = "quant_type quant_type_kwargs include_input_output_embeddings "
                 "untie_embedding_weights"},

    {.name = "quark",
     .applied = "algo_config",
     .harmless = "exclude softmax_quant_spec kv_cache_quant_config kv_cache_post_rope quant_mode "
                 "version pack_method",
     .parts = "global_quant_config=layer layer_quant_config*=layer layer_type_quant_config*=layer "
              "export=export"},
    // Quark adds it to the configs that it writes for other loaders too.
    {.name = "export",
     .applied = "pack_method weight_format",
     .harmless = "weight_merge_groups kv_cache_group min_kv_scale"},
    {.name = "layer",
     .harmless = "input_tensors output_tensors target_device",
     .refused = "bias",
     .parts = "weight=spec"},
    {.name = "spec",
     .applied = "dtype qscheme ch_axis group_size block_size scale_format",
     .harmless = "is_dynamic symmetric round_method scale_type zero_point_type observer_cls "
                 "scale_calculation_mode mx_element_dtype is_scale_quant enable_buffer_reuse "
                 "max_input_numel"},
});

// The first word of `list` that `is_wanted`, or an empty one.
template <typename Predicate>
std::string_view FindWord(std::string_view list, const Predicate& is_wanted) {
  while (!list.empty()) {
    const std::string_view word = list.substr(0, list.find(' '));
    if (is_wanted(word)) return word;
    list.remove_prefix(std::min(list.size(), word.size() + 1));
  }
  return {};
}

bool Lists(std::string_view list, std::string_view key) {
  return !FindWord(list, [&](std::string_view word) { return word == key; }).empty();
}

bool IsSet(const Json& value) {
  if (value.is_object() || value.is_array()) return !value.members().empty();
  return !value.is_null() && value.AsBool() != false && value.AsString() != "";
}

class KeyCheck {
 public:
  explicit KeyCheck(const Config& config) : config_(config) {}

  void Check(const Json& object, std::string_view row, const std::string& path) {
    if (!object.is_object()) return;
    for (const Json::Member& member : object.members()) {
      if (member.value.is_null() || Knows(row, member, path) || Knows("any", member, path))
        continue;
      // The same key may be there for each of many modules.
      if (seen_.insert(member.key).second) unknown.push_back(path + member.key);
    }
  }

  std::vector<std::string> unknown;

 private:
  bool Knows(std::string_view row, const Json::Member& member, const std::string& path) {
    const auto* const keys = std::ranges::find(kKeys, row, &Keys::name);
    if (keys == kKeys.end()) return false;
    if (Lists(keys->applied, member.key) || Lists(keys->harmless, member.key)) return true;
    if (Lists(keys->refused, member.key)) {
      if (!IsSet(member.value)) return true;
      FailUnsupported(config_.path, "the quantization config sets " + Quoted(path + member.key));
    }
    const auto is_part = [&](std::string_view part) { return CheckPart(part, member, path); };
    const auto knows = [&](std::string_view other) { return Knows(other, member, path); };
    return !FindWord(keys->parts, is_part).empty() || !FindWord(keys->also, knows).empty();
  }

  // Returns whether `part` is about this member.
  bool CheckPart(std::string_view part, const Json::Member& member, const std::string& path) {
    const std::string_view key = part.substr(0, part.find('='));
    const std::string_view row = part.substr(key.size() + 1);
    // MLX also says true or false of a module.
    const bool is_module =
        key == "*" && (member.value.is_object() ||
                       (member.value.AsBool() &&
                        (member.key.find('.') != std::string::npos || member.key == "lm_head")));
    if (key == member.key || is_module) {
      Check(member.value, row, path + member.key + ".");
      return true;
    }
    if (key != member.key + "*") return false;
    for (const Json::Member& item : member.value.members()) {
      Check(item.value, row, fmt::format("{}{}.{}.", path, member.key, item.key));
    }
    return true;
  }

  const Config& config_;
  std::set<std::string_view> seen_;
};

}  // namespace

std::vector<std::string> CheckKeys(const Config& config) {
  KeyCheck check(config);
  check.Check(config.json, config.family, "");
  return std::move(check.unknown);
}

}  // namespace tensorhaul::quant
