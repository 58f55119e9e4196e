#pragma once

#include "common.h"
#include "tensorhaul/sharding.h"

namespace tensorhaul::binding {

// For each dimension, (start, stop, step) triples.
using Ranges = std::vector<std::vector<std::tuple<int64_t, int64_t, int64_t>>>;

inline std::optional<Selection> ToSelection(const std::optional<Ranges>& ranges) {
  if (!ranges) return std::nullopt;
  Selection selection(ranges->size());
  for (size_t d = 0; d < ranges->size(); ++d) {
    for (const auto& [start, stop, step] : (*ranges)[d])
      selection[d].push_back({start, stop, step});
  }
  return selection;
}

}  // namespace tensorhaul::binding
