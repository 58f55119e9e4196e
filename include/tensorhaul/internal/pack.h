#pragma once

#include <optional>

#include "tensorhaul/pack.h"
#include "tensorhaul/value.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// A jagged tensor as torch holds it: the components are joined along their ragged dimension.
struct JaggedLayout {
  Dims shape{};
  int64_t ragged_dim = 0;
  Dims offsets{};  // One more than there are components.
};

// Throws kCorrupt if the components do not make a jagged tensor.
JaggedLayout LayOutJagged(const pack::Nested& nested);
// Fills `values`, which has the layout's shape in row-major order.
void JoinComponents(const pack::Nested& nested, const JaggedLayout& layout,
                    std::span<std::byte> values, const JobOptions& job);

// Views of the components of a jagged tensor. Throws unless the offsets ascend within `values`.
std::vector<ConstTensorView> SplitJagged(const ConstTensorView& values, int64_t ragged_dim,
                                         std::span<const int64_t> offsets);

// What a pickle describes, with nothing run. Nothing if it is damaged, or holds a tensor.
std::optional<Value> InertValueOf(const pack::Pickle& pickle);

}  // namespace tensorhaul::internal
