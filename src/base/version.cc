#include "tensorhaul/version.h"

namespace tensorhaul {

std::string_view Version() { return TENSORHAUL_VERSION; }

}  // namespace tensorhaul
