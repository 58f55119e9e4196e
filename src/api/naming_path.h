#pragma once

#include <string>
#include <string_view>

#include "tensorhaul/error.h"

namespace tensorhaul::api {

// Runs `work`, whose errors have no path, and rethrows them with `path` and then `context` before
// their message. A cancellation passes unchanged.
template <typename Work>
auto NamingPath(std::string_view path, const Work& work, std::string_view context = {}) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    throw Error(error.kind(), path, std::string(context) + error.what(), error.system_error());
  }
}

}  // namespace tensorhaul::api
