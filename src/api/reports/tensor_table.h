#pragma once

#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"

namespace tensorhaul::api {

// A table for people, in which tensors that differ only in their layer numbers share a line.
std::string TensorTable(const std::vector<TensorInfo>& tensors);

}  // namespace tensorhaul::api
