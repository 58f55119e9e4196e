#pragma once

#include <span>
#include <vector>

#include "formats/deepspeed/state_file.h"

// Puts together the parameters that ZeRO has flattened and cut. No element is read.
namespace tensorhaul::formats::deepspeed {

// The trained parameters of each of the optimizer's groups, in the order in which they lie.
using Groups = std::vector<std::vector<Parameter>>;

// The number of ranks that an optimizer's file says there are.
int64_t PartitionCount(const StateFile& optimizer);

// The float32 masters, from all ranks' optimizer files. Throws unless they fit the groups.
std::vector<StoredTensor> JoinMasters(const Groups& groups, std::span<const StateFile> optimizers);

// Stage 3's frozen parameters, from all ranks' model files.
std::vector<StoredTensor> JoinFrozen(std::span<const StateFile> models);

// A universal checkpoint's file of one parameter.
StoredTensor UniversalMaster(const Parameter& parameter, const StateFile& file);

}  // namespace tensorhaul::formats::deepspeed
