#pragma once

#include <fmt/core.h>

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "tensorhaul/error.h"

namespace tensorhaul {

// Throws an Error. `path` may be empty when no file is involved.
template <typename... Args>
[[noreturn]] void Fail(ErrorKind kind, std::string_view path, fmt::format_string<Args...> message,
                       Args&&... args) {
  throw Error(kind, path, fmt::format(message, std::forward<Args>(args)...));
}

// Throws "path: cannot <action>: <the system's words>".
[[noreturn]] void FailSystem(std::string_view path, std::string_view action, int error);

// A name from a file as messages show it: quoted, escaped, and cut if it is very long.
std::string Quoted(std::string_view name);

// "'a', 'b' and 3 more".
std::string QuotedList(std::span<const std::string> names, size_t most = 8);

}  // namespace tensorhaul
