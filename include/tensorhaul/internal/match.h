#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// The tensors under a dotted path, with that taken off their names. Throws if there are none.
Checkpoint Subtree(const Checkpoint& checkpoint, const std::string& path);

// A tensor that a model wants filled.
struct Parameter {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape{};  // Of the whole, if it is sharded.
  // Parameters with one non-negative number are the same memory, which any one of them can fill.
  int64_t tie = -1;
};

struct Match {
  // Holds a tensor of the right name and shape for each parameter that is to be read.
  Checkpoint checkpoint;
  std::vector<size_t> to_read{};  // Positions among the parameters.
  std::vector<std::string> missing{};
  std::vector<std::string> unexpected{};
};

// Finds the tensor for each parameter, fusing or splitting experts as transformers does. Throws one
// error that lists each wrong shape or dtype, each gap in the experts and, if `strict`, each
// missing parameter.
Match MatchParameters(const Checkpoint& checkpoint, std::span<const Parameter> parameters,
                      bool strict);

}  // namespace tensorhaul::internal
