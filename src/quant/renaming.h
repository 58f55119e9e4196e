#pragma once

#include <functional>
#include <span>
#include <string>

#include "quant/recognise.h"

namespace tensorhaul::quant {

// The name that one of a weight's stored tensors takes when the weight becomes `new_name`.
// Throws, naming `path`, if no loader could pair the two afterwards.
std::string FollowRename(const Weight& weight, const formats::StoredTensor& stored,
                         const std::string& new_name, const std::string& path);

// Updates a quantization config's lists of modules, given the tensors' names before `rename`.
void RenameModuleLists(Json& config, std::span<const std::string> old_names,
                       const std::function<std::string(const std::string&)>& rename);

}  // namespace tensorhaul::quant
