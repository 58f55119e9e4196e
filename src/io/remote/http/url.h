#pragma once

#include <string>
#include <string_view>

namespace tensorhaul::io {

// The parts of an http or https URL, as they are spelled in it.
struct Url {
  std::string scheme{};
  std::string login{};  // "user:password@", or empty.
  std::string host{};   // With the port, unless that is the scheme's own.
  std::string path{};
  std::string query{};  // With its question mark, or empty.

  // Throws an error that calls it `role`, and does not show it.
  static Url Parse(const std::string& text, std::string_view role);

  std::string origin() const { return scheme + "://" + host; }
};

// Escapes all but letters, digits and "-._~".
std::string PercentEncoded(std::string_view text);
// The same, but slashes stay.
std::string PercentEncodedPath(std::string_view path);
std::string PercentDecoded(std::string_view text);

}  // namespace tensorhaul::io
