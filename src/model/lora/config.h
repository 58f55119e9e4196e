#pragma once

#include <string>
#include <string_view>

#include "base/dims.h"
#include "base/json.h"

namespace tensorhaul::model {

// PEFT's adapter_config.json. A `module` is a path in the model that PEFT has wrapped.
class LoraConfig {
 public:
  // Throws for a kind of adapter that cannot be merged into the unchanged base.
  LoraConfig(Json json, std::string path);

  const std::string& path() const { return path_; }
  bool uses_dora() const { return json_["use_dora"].AsBool() == true; }
  bool says_transposed() const { return json_["fan_in_fan_out"].AsBool() == true; }
  // The class of the model that was trained, or the end of its name; empty if that is not recorded.
  std::string_view trained_class() const;
  bool trains_classifier() const;
  // Earlier versions took the weights of all experts to be [experts, inputs, outputs].
  bool knows_order_of_experts() const;

  // What the product of the factors is multiplied by. Throws unless the config gives this rank.
  float ScaleOf(const std::string& module, int64_t rank) const;
  bool TargetsParameter(std::string_view name) const;
  // Whether PEFT has trained a copy of a module that holds this tensor.
  bool SavesModuleOf(std::string_view name) const;
  // The rows of a module's trainable tokens; empty if it has none.
  Dims TokensOf(std::string_view module) const;

 private:
  const Json& Setting(std::string_view key, std::string_view patterns,
                      const std::string& module) const;

  Json json_;
  std::string path_;
};

}  // namespace tensorhaul::model
