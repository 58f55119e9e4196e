#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "io/remote/remote_source.h"

// Parses the XML in which S3 answers.
namespace tensorhaul::io {

// What lies under a prefix, by the rest of each key.
struct Listing {
  std::map<std::string, FileVersion> files{};
  std::set<std::string> folders{};

  // Returns the token that asks for the next page, unless this is the last. Errors name `name`.
  std::optional<std::string> AddPage(std::string_view xml, const std::string& prefix,
                                     std::string_view name);
};

// Whether the answer is a success, and has no error in its body.
bool HasResult(const HttpResponse& answer);
// The text of a child of the answer's root, or empty.
std::string FieldOf(const HttpResponse& answer, const char* name);

}  // namespace tensorhaul::io
