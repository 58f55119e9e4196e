#pragma once

#include <optional>
#include <span>
#include <vector>

#include "catalog/file_layout.h"
#include "quant/recognise.h"
#include "tensorhaul/sharding.h"
#include "views/logical.h"

// Cutting and joining weights that stay quantized: what is done to the values is done to the codes
// and the scales. Only layouts that are known here are cut, and never inside a block.
namespace tensorhaul::views {

// A weight that is stored as floating codes and then a grid of scales.
struct BlockLayout {
  Dims block{};  // The values under one scale, in the stored orientation.
  int64_t cell_size = 1;
  bool transposed = false;
  // The blocks are whole matrices, so each part of one can take a copy of its scale.
  bool scales_repeat = false;
};

// Nothing for a scheme with any other layout.
std::optional<BlockLayout> LayoutOf(const quant::Weight& weight);

// The stored form of `tensor`, in the order of `first.stored`. It is `first`, or is made from that
// and other weights like it. The names are those of `first`'s tensors.
std::vector<LogicalTensor> StoredForm(const LogicalTensor& tensor, const quant::Weight& first);

// What `selection` of a weight's values takes of each tensor in its stored form.
std::vector<Selection> SelectStored(const LogicalTensor& tensor, Selection selection,
                                    const std::optional<BlockLayout>& layout,
                                    std::span<const TensorSpec> stored);

// The refusal that all of these share, and its usual reason.
inline constexpr std::string_view kUnknownLayout = "its codes and scales cannot be rearranged";
[[noreturn]] void FailToCut(std::string_view name, std::string_view reason);

}  // namespace tensorhaul::views
