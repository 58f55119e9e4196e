#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "io/remote/s3/signature.h"

// Parses AWS's profile files, and what a credential process prints.
namespace tensorhaul::io {

using Profile = std::map<std::string, std::string>;

// Adds the keys of the sections of an INI file that have one of these titles, and returns whether
// there is any. The lines under a key such as "s3 =" are left out.
bool ParseSection(std::string text, std::span<const std::string> titles, Profile& profile);

struct ExpiringKeys {
  AccessKeys keys{};
  std::chrono::system_clock::time_point renew_at{};  // Shortly before they expire.
};

// Nothing if it is not JSON. Keys that it lacks are empty.
std::optional<ExpiringKeys> ParsePrintedKeys(std::string_view text,
                                             std::chrono::system_clock::time_point now);

}  // namespace tensorhaul::io
