#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/box_index.h"
#include "catalog/catalog.h"
#include "quant/encoding.h"
#include "views/progression.h"

namespace tensorhaul::views {

struct LowRankSum;

// Where values come from: one of a stored tensor, a quantized weight and a computed matrix.
struct Leaf {
  StoredPtr stored{};
  std::shared_ptr<const quant::Encoding> quantized{};
  std::shared_ptr<const LowRankSum> sum{};
  // Finds the chunks of a tensor that has many; else null.
  std::shared_ptr<const BoxIndex> chunk_index{};

  const Dims& shape() const;
};

// An evenly spaced grid of a logical tensor's elements, which shows such a grid of a leaf's.
struct Part {
  static constexpr int64_t kNewAxis = -1;

  // What the part covers of one dimension, and how far each step of that moves in the leaf.
  struct Span {
    Progression indices{};
    int64_t leaf_step = 1;
  };

  std::vector<Span> spans{};
  Leaf leaf{};
  // The leaf's element that appears at the part's first.
  Dims leaf_origin{};
  // For each logical dimension, the leaf's dimension that it runs along, or kNewAxis where the part
  // has one index. The leaf's other dimensions stay at `leaf_origin`.
  Dims leaf_axes{};

  // Shrinks the part to these positions among its indices along `dim`.
  void Keep(size_t dim, const Progression& positions);
  // The part covers one index of the dimension that comes or goes.
  void InsertDimension(size_t dim, int64_t index);
  void EraseDimension(size_t dim);
};

// A tensor as the user sees it. Its parts cover it exactly once.
struct LogicalTensor {
  enum class Role {
    kPlain,
    kDequantized,  // Some part is decoded on the way.
    kCodes,        // A quantized weight as stored: it must not be cast.
    kCompanion,    // A scale or the like, as stored.
  };

  std::string name{};
  DType dtype = DType::kU8;
  Dims shape{};
  std::vector<Part> parts{};
  Role role = Role::kPlain;
  std::string scheme{};
  // What it is made from. For a quantized weight: the codes, then all that travels with them.
  std::vector<StoredPtr> stored{};

  // A stored tensor as it is.
  static LogicalTensor Of(const StoredPtr& stored);
  // A quantized weight's values, in the stored orientation.
  static LogicalTensor Of(std::string name, DType dtype,
                          std::shared_ptr<const quant::Encoding> quantized);
  // All of a leaf. The caller lists what it is made from.
  static LogicalTensor Of(std::string name, DType dtype, Leaf leaf);

  int64_t size_bytes() const { return ElementCount(shape) * ElementSize(dtype); }
  // What users are shown: differs from `shape` for the bit-packed dtypes.
  const Dims& declared_shape() const;
  bool is_stored_form() const { return role == Role::kCodes || role == Role::kCompanion; }
  // Whether "cast every floating tensor" applies.
  bool follows_dtype() const {
    return role == Role::kDequantized ||
           (role == Role::kPlain && IsFloating(dtype) && dtype != DType::kF8E8M0);
  }
};

// Swaps two dimensions. No data moves.
LogicalTensor Transposed(LogicalTensor tensor, size_t a, size_t b);

}  // namespace tensorhaul::views
