#pragma once

#include <string>
#include <string_view>

namespace tensorhaul::pickle {

// The fewest little-endian bytes of an integer other than 0 that is given as decimal digits, maybe
// with a minus. It takes quadratic time.
std::string TwosComplement(std::string_view decimal);

}  // namespace tensorhaul::pickle
