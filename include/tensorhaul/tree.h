#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/value.h"

namespace tensorhaul {

// What was saved, with each tensor by its name. For safetensors, one dict of them.
TENSORHAUL_API Value TreeOf(const Checkpoint& checkpoint);

// A tensor that was saved as a view of the row-major tensor `base`. The numbers count elements.
struct Alias {
  std::string base;
  int64_t offset = 0;
  Dims strides{};
};

// The tensors that shared memory with another, by name. Tied weights are among them.
TENSORHAUL_API std::map<std::string, Alias> AliasesOf(const Checkpoint& checkpoint,
                                                      const JobOptions& job = {});

}  // namespace tensorhaul
