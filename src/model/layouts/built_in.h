#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/layouts/table.h"

// The tables for Megatron-Core, torchtitan, and Meta's and Mistral's releases.
namespace tensorhaul::model {

// What users may ask for. "torchtitan" stands for whichever version the names are of.
std::vector<std::string> LayoutNames();

// The layout that these names are of; empty if none. Those that share their names differ only in
// what they are called, and `is_a_run` says that the tensors are from a DCP folder or a live model.
std::string_view RecogniseLayout(std::span<const std::string> names, const Json& config,
                                 bool is_a_run);

// Throws an Error without a path if the layout has no table for the config's model_type. `settings`
// are the trainer's own, or null.
LayoutTable BuiltInTable(std::string_view name, const Json& config, const Json& settings);

// Whether a tensor of this name may have its rows in another order than transformers' q_proj and
// k_proj have, in a model with this config, which may be null.
bool HasOtherRowOrder(std::string_view name, const Json& config);

}  // namespace tensorhaul::model
