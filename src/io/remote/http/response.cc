#include "io/remote/http/response.h"

#include <algorithm>

#include "base/text.h"

namespace tensorhaul::io {
namespace {

// The hub sends `"api";r=0;t=55`. Other servers send `limit=9, remaining=0, reset=55`.
std::optional<int64_t> SecondsUntilReset(std::string_view rate_limit) {
  while (!rate_limit.empty()) {
    const std::string_view item = rate_limit.substr(0, rate_limit.find_first_of(";,"));
    const auto parts = MatchGlob("*=*", Trimmed(item));
    if (parts && ((*parts)[0] == "t" || (*parts)[0] == "reset")) return ParseCount((*parts)[1]);
    rate_limit.remove_prefix(std::min(item.size() + 1, rate_limit.size()));
  }
  return std::nullopt;
}

}  // namespace

std::string_view HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? std::string_view(found->second) : "";
}

std::optional<ContentRange> HttpResponse::range() const {
  const auto parts = MatchGlob("bytes *-*/*", header("content-range"));
  if (!parts) return std::nullopt;
  const int64_t start = ParseCount((*parts)[0]).value_or(-1);
  const int64_t last = ParseCount((*parts)[1]).value_or(-1);
  const int64_t total = ParseCount((*parts)[2]).value_or(-1);
  if (start < 0 || last < start || total <= last) return std::nullopt;
  return ContentRange{start, last + 1, total};
}

std::chrono::seconds HttpResponse::pause() const {
  std::optional<int64_t> seconds;
  if (status == 429) seconds = SecondsUntilReset(header("ratelimit"));
  if (!seconds) seconds = ParseCount(header("retry-after"));
  return std::chrono::seconds(std::min<int64_t>(seconds.value_or(0), 300));
}

std::string_view HttpResponse::next_page() const {
  std::string_view links = header("link");
  while (const auto link = MatchGlob("*<*>*", links)) {
    links = (*link)[2];
    const std::string parameters = Lowercase(links.substr(0, links.find('<')));
    if (Contains(parameters, "rel=\"next\"") || Contains(parameters, "rel=next")) return (*link)[1];
  }
  return {};
}

void HttpResponse::AddHeaderLine(std::string_view line) {
  constexpr size_t kMostHeaders = 1000;
  if (line.starts_with("HTTP/")) {
    headers.clear();
    status = static_cast<int>(ParseCount(line.substr(line.find(' ') + 1, 3)).value_or(0));
  } else if (const size_t colon = line.find(':');
             colon != std::string_view::npos && headers.size() < kMostHeaders) {
    headers[Lowercase(line.substr(0, colon))] = Trimmed(line.substr(colon + 1));
  }
}

}  // namespace tensorhaul::io
