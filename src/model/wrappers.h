#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What wrapping a module adds to the names of its tensors.
namespace tensorhaul::model {

// DDP and DataParallel, and PEFT, put these before every name. A model may have such a child of its
// own, so one name alone does not show a wrapper.
inline constexpr auto kWrapperPrefixes =
    std::to_array<std::string_view>({"module.", "base_model.model."});

// torch.compile, activation checkpointing and FSDP insert these at any depth.
inline constexpr auto kInsertedParts = std::to_array<std::string_view>(
    {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."});

// PEFT moves each layer that it adapts to this child.
inline constexpr std::string_view kAdaptedLayer = "base_layer.";

// The path, with its last dot, of the module in which PEFT has moved this tensor to kAdaptedLayer.
std::optional<std::string_view> AdaptedModule(std::string_view name);

// `name` without each occurrence of `part`, which is one or more whole components and a dot.
std::string WithoutPart(std::string name, std::string_view part);

// A name, or a path that ends in a dot, without any part that a wrapper may have added at any
// depth. PEFT's "base_layer" and its default adapter's name go too.
std::string Unwrapped(std::string_view name);

// Unwraps two lists of names alike. Where that would make two names of either list equal, the part
// is the model's own, and all names that would come to that one stay as they are. False if no name
// has a wrapper's part.
bool UnwrapBoth(std::vector<std::string>& first, std::vector<std::string>& second);

}  // namespace tensorhaul::model
