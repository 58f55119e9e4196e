#pragma once

#include <string_view>

#include "tensorhaul/export.h"

namespace tensorhaul {

// Of the library that is linked: "1.2.3".
TENSORHAUL_API std::string_view Version();

}  // namespace tensorhaul
