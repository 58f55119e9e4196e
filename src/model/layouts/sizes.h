#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/json.h"

namespace tensorhaul::model {

// The size that a table means by a word: a number, a key of the model's config, or one of heads,
// kv_heads, group, head_dim and half_head_dim. Nothing for any other word. Throws an Error without
// a path if the config does not give one of those five.
std::optional<int64_t> SizeNamed(std::string_view word, const Json& config);

}  // namespace tensorhaul::model
