#pragma once

#include <memory>

#include "io/store.h"

namespace tensorhaul::io {

// The file systems of this machine. Keys are paths.
std::shared_ptr<const Store> MakeLocalStore();

}  // namespace tensorhaul::io
