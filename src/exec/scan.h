#pragma once

#include <functional>
#include <span>
#include <vector>

#include "exec/integrity_check.h"
#include "views/logical.h"

namespace tensorhaul::exec {

// A tensor to be read as `dtype`.
struct Reading {
  const views::LogicalTensor* tensor;
  DType dtype;
};

// Tensors of one shape that are read side by side.
using Readings = std::vector<Reading>;

// Is shown the same row-major run of each reading of group number `group`, on any thread.
using ScanVisitor =
    std::function<void(size_t group, std::span<const std::span<const std::byte>> runs)>;

// Streams every element past `visit`, within the job's budget. The tensors are added to
// `integrity`, which is then finished.
void Scan(std::span<const Readings> groups, IntegrityCheck& integrity, const JobOptions& options,
          const ScanVisitor& visit);

}  // namespace tensorhaul::exec
