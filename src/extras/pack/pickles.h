#pragma once

#include <optional>

#include "tensorhaul/pack.h"

namespace tensorhaul::pack {

// The NumPy scalar or plain array that a pickle would rebuild, if that is all it does. The format
// has no other spelling for scalars. The result points into `pickle`, and its size is not checked.
std::optional<Array> FindNumPyValue(Bytes pickle);

}  // namespace tensorhaul::pack
