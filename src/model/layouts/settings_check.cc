#include "model/layouts/settings_check.h"

#include <array>
#include <cmath>

#include "base/fail.h"
#include "model/architecture.h"
#include "model/layouts/sizes.h"

namespace tensorhaul::model {
namespace {

using KeyPair = std::pair<std::string_view, std::string_view>;

// Megatron's key or Meta's, and a table's word.
constexpr auto kHeadSizes = std::to_array<KeyPair>({{"num_attention_heads", "heads"},
                                                    {"num_query_groups", "kv_heads"},
                                                    {"kv_channels", "head_dim"},
                                                    {"n_heads", "heads"},
                                                    {"n_kv_heads", "kv_heads"},
                                                    {"head_dim", "head_dim"}});

// Their key, and the config's.
constexpr auto kOtherNumbers = std::to_array<KeyPair>({{"rotary_base", "rope_theta"},
                                                       {"rope_theta", "rope_theta"},
                                                       {"norm_epsilon", "rms_norm_eps"},
                                                       {"layernorm_epsilon", "rms_norm_eps"},
                                                       {"norm_eps", "rms_norm_eps"},
                                                       {"moe_router_topk", "num_experts_per_tok"}});

// Megatron's switches, each with the value under which none of the tables holds.
constexpr auto kOtherModels =
    std::to_array<std::pair<std::string_view, bool>>({{"apply_layernorm_1p", true},
                                                      {"layernorm_zero_centered_gamma", true},
                                                      {"attention_output_gate", true},
                                                      {"multi_latent_attention", true},
                                                      {"swiglu", false}});

std::optional<double> NumberInConfig(const Json& config, std::string_view key) {
  const std::optional<double> own = TextConfig(config)[key].AsDouble();
  return own ? own : TextConfig(config)["rope_parameters"][key].AsDouble();
}

void CheckHeads(const Json& settings, const std::string& path, const Json& config) {
  for (const auto& [key, word] : kHeadSizes) {
    // Megatron then ignores its number of groups.
    const bool has_no_groups =
        key == "num_query_groups" && settings["group_query_attention"].AsBool() == false;
    const std::optional<int64_t> own =
        settings[has_no_groups ? "num_attention_heads" : key].AsInt();
    if (!own || own == SizeNamed(word, config)) continue;
    Fail(ErrorKind::kInvalidArgument, path,
         "the run has {} = {}, but the config has {}; is it this model's?", word, *own,
         SizeNamed(word, config).value_or(0));
  }
}

}  // namespace

void CheckSettings(const Json& settings, const std::string& path, const Json& config,
                   std::vector<std::string>& warnings) {
  for (const auto& [key, value] : kOtherModels) {
    if (settings[key].AsBool() != value) continue;
    Fail(ErrorKind::kUnsupported, path, "the run has {} = {}, so it is no model of type {}", key,
         value, Quoted(ModelType(config)));
  }
  CheckHeads(settings, path, config);
  const auto differs = [&](std::string_view key, double own, double theirs) {
    warnings.push_back(fmt::format("{}: the run has {} = {}, but the config says {}",
                                   Printable(path), key, own, theirs));
  };
  for (const auto& [key, their_key] : kOtherNumbers) {
    const std::optional<double> own = settings[key].AsDouble();
    const std::optional<double> theirs = NumberInConfig(config, their_key);
    constexpr double kRounding = 1e-6;
    if (own && theirs && std::abs(*own - *theirs) > kRounding * std::abs(*own))
      differs(key, *own, *theirs);
  }
  if (const double share = settings["rotary_percent"].AsDouble().value_or(1); share != 1) {
    differs("rotary_percent", share, 1);
  }
  // The rows after the config's vocabulary are cut off, and padding is never most of them.
  const double kept = NumberInConfig(config, "vocab_size").value_or(0);
  for (const auto& [key, most] : {std::pair("vocab_size", kept), {"padded_vocab_size", 2 * kept}}) {
    if (const double tokens = settings[key].AsDouble().value_or(0); tokens > most)
      differs(key, tokens, kept);
  }
}

}  // namespace tensorhaul::model
