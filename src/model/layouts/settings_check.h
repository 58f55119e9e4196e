#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace tensorhaul::model {

// Compares a trainer's own settings, from the file `path`, with a model's config. It throws where a
// layout would give wrong tensors of the right shapes, and warns where the tensors are right but
// transformers would compute otherwise with them.
void CheckSettings(const Json& settings, const std::string& path, const Json& config,
                   std::vector<std::string>& warnings);

}  // namespace tensorhaul::model
