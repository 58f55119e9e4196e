#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace tensorhaul::io {

// Names are in lower case.
using HttpHeaders = std::map<std::string, std::string, std::less<>>;

// The bytes that a 206 answer says that it holds.
struct ContentRange {
  int64_t start = 0;
  int64_t end = 0;
  int64_t total = 0;
};

struct HttpResponse {
  int status = 0;
  HttpHeaders headers{};
  std::string body{};
  std::string location{};  // The whole URL to which it redirects.
  int64_t attempts = 1;

  bool ok() const { return status / 100 == 2; }
  // Empty if it is absent.
  std::string_view header(std::string_view name) const;
  std::optional<ContentRange> range() const;
  // How long the server asks us to wait before the next attempt; five minutes at most.
  std::chrono::seconds pause() const;
  // The URL of a listing's next page, or empty.
  std::string_view next_page() const;

  // Takes the status line, which starts the headers anew, or a header. Other lines are ignored.
  void AddHeaderLine(std::string_view line);
};

}  // namespace tensorhaul::io
