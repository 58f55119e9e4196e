#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "views/logical.h"

namespace tensorhaul::views {

// The one kind of tensor that is computed from others: the matrix base + (left right) * scale. All
// of it is float32, and the products are added in the order of their rank.
struct LowRankSum {
  // Each row or column of the sum is then scaled to a given length, as in DoRA.
  struct Lengths {
    LogicalTensor values;  // [rows] or [columns]
    size_t axis;           // The one that `values` runs along.
  };

  // The factors that do that, for a block of rows or columns. The first tile to need them sets
  // them.
  struct Factors {
    std::mutex mutex;
    std::vector<float> values;
  };

  LogicalTensor base;   // [rows, columns]. It is rounded to its own dtype first.
  LogicalTensor left;   // [rows, rank]
  LogicalTensor right;  // [rank, columns]
  float scale = 1;
  std::optional<Lengths> lengths{};
  mutable std::vector<Factors> factors{};

  int64_t rank() const { return left.shape[1]; }
  // How many rows or columns share one entry of `factors`.
  int64_t block_lines() const;
  // All but the base.
  std::vector<const LogicalTensor*> adapter() const;
};

// A tensor with the name and the dtype of the base. The shapes must fit and not be empty, and no
// input may be computed itself.
LogicalTensor Computed(LowRankSum sum);

bool IsComputed(const LogicalTensor& tensor);

}  // namespace tensorhaul::views
