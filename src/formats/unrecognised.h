#pragma once

#include <string_view>

namespace tensorhaul::formats {

// Throws an error that says what a file that is no checkpoint is, going by its first bytes.
[[noreturn]] void FailUnrecognised(std::string_view path, std::string_view head);

}  // namespace tensorhaul::formats
