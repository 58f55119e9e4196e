#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"

namespace tensorhaul {

// A checkpoint's tensor, or one made of others. Making it reads nothing, and reading a part of it
// reads only that. Copies are cheap, and keep the files open. Negative dimensions count from the
// end.
class TENSORHAUL_API View {
 public:
  View(const Checkpoint& checkpoint, std::string_view name);

  static View Stack(std::span<const View> views, int64_t dim);
  static View Concatenate(std::span<const View> views, int64_t dim);
  // The sizes must add up to that of the dimension.
  std::vector<View> Split(const Dims& sizes, int64_t dim) const;
  // One view for each index of the dimension, without it.
  std::vector<View> Unstack(int64_t dim) const;
  View Transpose(int64_t a, int64_t b) const;

  TensorInfo info() const;

  // Opaque outside the library.
  struct __attribute__((visibility("hidden"))) State;
  explicit View(std::shared_ptr<const State> state);
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

// A checkpoint that holds these views, of which there is at least one, under these names.
TENSORHAUL_API Checkpoint Compose(std::span<const std::pair<std::string, View>> views);

// The tensors under a dotted path, with that taken off their names. Throws if there are none.
TENSORHAUL_API Checkpoint Subtree(const Checkpoint& checkpoint, const std::string& path);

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
TENSORHAUL_API Match MatchParameters(const Checkpoint& checkpoint,
                                     std::span<const Parameter> parameters, bool strict);

}  // namespace tensorhaul
