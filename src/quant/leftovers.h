#pragma once

#include <string_view>

#include "quant/scheme.h"

// The tensors that no recogniser took.
namespace tensorhaul::quant {

// Throws if the tensor's values are not what they seem. `quantized` says that the checkpoint is,
// and `scale_suffix` is what its method puts after a weight's name.
void CheckPlain(const StoredTensor& tensor, const RecogniserInput& input,
                std::string_view scale_suffix, bool quantized);

// Refuses codes that have a scale, but are of no scheme that we know.
[[noreturn]] void FailScaled(const StoredTensor& codes, const StoredTensor& scale,
                             const RecogniserInput& input);

// Gives an activation scale to its module's weight; one of a module that is not quantized stays a
// plain tensor. Scales of the cache, which have no weight, go to their own list.
// `weights` starts empty, and gets the weights by name when that is first needed.
void PlaceActivationScale(const StoredPtr& tensor, FlatMap<std::string_view, Weight*>& weights,
                          Recognition& result);

}  // namespace tensorhaul::quant
