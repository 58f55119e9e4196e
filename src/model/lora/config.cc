#include "model/lora/config.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <regex>

#include "base/fail.h"
#include "base/text.h"
#include "model/architecture.h"

namespace tensorhaul::model {
namespace {

// The other ways to begin, such as PiSSA and LoftQ, change the base's weights.
constexpr auto kStartsFromBase =
    std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});

constexpr auto kOtherKinds = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"kasa_config", "KaSA changes the base's weights"},
    {"alora_invocation_tokens", "aLoRA applies only to some of the tokens"},
    {"use_qalora", "QALoRA pools its inputs"},
    {"layer_replication", "it repeats layers of the base"},
    {"arrow_config", "Arrow chooses among adapters as it runs"},
    {"use_bdlora", "BD-LoRA stores its factors in blocks"},
});

bool IsSet(const Json& value) {
  return value.is_object() || value.is_array() ? !value.members().empty()
                                               : !value.is_null() && value.AsBool() != false;
}

// As Python's re.match(rf"(.*\.)?({pattern})$", module).
bool MatchesTail(const std::string& pattern, const std::string& module) {
  // A config may list every module, and compiling each for each would take long.
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.';
  };
  if (std::ranges::all_of(pattern, is_plain)) {
    if (pattern.size() > module.size()) return false;
    const size_t start = module.size() - pattern.size();
    return (start == 0 || module[start - 1] == '.') &&
           std::ranges::equal(pattern, module.substr(start),
                              [](char a, char b) { return a == '.' || a == b; });
  }
  constexpr size_t kLongestPattern = 2000;
  if (pattern.size() > kLongestPattern)
    throw std::regex_error(std::regex_constants::error_complexity);
  // Such escapes as Python's \A and \Z would be taken for letters.
  for (size_t at = 0; (at = pattern.find('\\', at)) < pattern.size() - 1; at += 2) {
    const auto next = static_cast<unsigned char>(pattern[at + 1]);
    if (std::isalpha(next) != 0 && !Contains("bBdDsSwW", pattern.substr(at + 1, 1)))
      throw std::regex_error(std::regex_constants::error_escape);
  }
  auto syntax = std::regex::ECMAScript;
#ifdef __GLIBCXX__
  // It would otherwise backtrack without limit.
  syntax |= std::regex_constants::__polynomial;
#endif
  return std::regex_match(module, std::regex(R"((.*\.)?()" + pattern + ")", syntax));
}

}  // namespace

LoraConfig::LoraConfig(Json json, std::string path)
    : json_(std::move(json)), path_(std::move(path)) {
  if (const std::string_view type = json_["peft_type"].AsString().value_or(""); type != "LORA") {
    Fail(ErrorKind::kUnsupported, path_, "its peft_type is {}, and only LORA can be merged",
         Quoted(type));
  }
  const auto start = json_["init_lora_weights"].AsString();
  if (start && std::ranges::count(kStartsFromBase, Lowercase(*start)) == 0) {
    Fail(ErrorKind::kUnsupported, path_,
         "init_lora_weights is {}, so it was trained on other weights than the base's; have peft "
         "merge it, or convert it to a plain LoRA",
         Quoted(*start));
  }
  for (const auto& [key, why] : kOtherKinds) {
    if (IsSet(json_[key]))
      Fail(ErrorKind::kUnsupported, path_, "it has {}, and cannot be merged: {}", key, why);
  }
  for (const std::string_view key : {"use_dora", "use_rslora", "fan_in_fan_out"}) {
    if (json_[key].is_null() || json_[key].AsBool()) continue;
    Fail(ErrorKind::kCorrupt, path_, "{} must be true or false", key);
  }
  for (const std::string_view key : {"rank_pattern", "alpha_pattern"}) {
    if (!json_[key].is_null() && !json_[key].is_object())
      Fail(ErrorKind::kCorrupt, path_, "{} must be an object", key);
  }
}

std::string_view LoraConfig::trained_class() const {
  if (json_["task_type"].AsString() == "CAUSAL_LM") return "CausalLM";
  return json_["auto_mapping"]["base_model_class"].AsString().value_or("");
}

bool LoraConfig::trains_classifier() const {
  const std::string_view task = json_["task_type"].AsString().value_or("");
  return task.ends_with("_CLS") || task == "QUESTION_ANS";
}

bool LoraConfig::knows_order_of_experts() const {
  return !NaturalLess(json_["peft_version"].AsString().value_or(""), "0.22");
}

const Json& LoraConfig::Setting(std::string_view key, std::string_view patterns,
                                const std::string& module) const {
  for (const auto& [pattern, value] : json_[patterns].members()) {
    try {
      if (MatchesTail(pattern, module)) return value;
    } catch (const std::regex_error& error) {
      Fail(ErrorKind::kUnsupported, path_, "the expression {} in {} cannot be used: {}",
           Quoted(pattern), patterns, error.what());
    }
  }
  return json_[key];
}

float LoraConfig::ScaleOf(const std::string& module, int64_t rank) const {
  const Json& stated = Setting("r", "rank_pattern", module);
  if (stated.AsInt() != rank) {
    Fail(ErrorKind::kCorrupt, path_,
         "gives {} the rank {}, but its factors have {}; is it this adapter's?", Quoted(module),
         Printable(stated.Dump()), rank);
  }
  const std::optional<double> alpha = Setting("lora_alpha", "alpha_pattern", module).AsDouble();
  if (!alpha || !std::isfinite(*alpha))
    Fail(ErrorKind::kCorrupt, path_, "gives {} no number as its lora_alpha", Quoted(module));
  const auto divisor = static_cast<double>(rank);
  return static_cast<float>(*alpha /
                            (json_["use_rslora"].AsBool() == true ? std::sqrt(divisor) : divisor));
}

bool LoraConfig::TargetsParameter(std::string_view name) const {
  return std::ranges::any_of(json_["target_parameters"].members(), [&](const Json::Member& target) {
    return EndsInComponents(name, target.value.AsString().value_or(""));
  });
}

bool LoraConfig::SavesModuleOf(std::string_view name) const {
  return std::ranges::any_of(json_["modules_to_save"].members(), [&](const Json::Member& saved) {
    return Contains(fmt::format(".{}", name),
                    fmt::format(".{}.", saved.value.AsString().value_or("")));
  });
}

Dims LoraConfig::TokensOf(std::string_view module) const {
  const Json* listed = &json_["trainable_token_indices"];
  if (listed->is_object()) {
    const auto& modules = listed->members();
    const auto own = std::ranges::find_if(
        modules, [&](const Json::Member& one) { return EndsInComponents(module, one.key); });
    if (own == modules.end()) return {};
    listed = &own->value;
  }
  Dims rows;
  for (const Json::Member& row : listed->members()) rows.push_back(row.value.AsInt().value_or(-1));
  return rows;
}

}  // namespace tensorhaul::model
