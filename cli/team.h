#pragma once

#include <optional>

#include "tensorhaul/convert.h"

namespace tensorhaul::cli {

// Under torchrun, `python -m tensorhaul` starts this program on each rank, and relays its messages
// to the others through torch.distributed. Nothing if the program was started in another way.
std::optional<Team> InheritedTeam();

}  // namespace tensorhaul::cli
