#include "io/remote/http/url.h"

#include <curl/curl.h>

#include <memory>

#include "base/fail.h"

namespace tensorhaul::io {
namespace {

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

CurlText Own(char* text) {
  if (text == nullptr) throw std::bad_alloc();
  return {text, curl_free};
}

}  // namespace

Url Url::Parse(const std::string& text, std::string_view role) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (parsed == nullptr) throw std::bad_alloc();
  const auto part = [&](CURLUPart which, std::string_view before = "") {
    char* found = nullptr;
    curl_url_get(parsed.get(), which, &found, CURLU_NO_DEFAULT_PORT);
    return found != nullptr ? std::string(before) + Own(found).get() : "";
  };
  const CURLUcode code =
      curl_url_set(parsed.get(), CURLUPART_URL, text.c_str(), CURLU_PATH_AS_IS | CURLU_ALLOW_SPACE);
  const std::string scheme = part(CURLUPART_SCHEME);
  if (code != CURLUE_OK || (scheme != "http" && scheme != "https")) {
    Fail(ErrorKind::kInvalidArgument, "", "{} is not a URL that starts with http:// or https://{}",
         role, code != CURLUE_OK ? fmt::format(" ({})", curl_url_strerror(code)) : "");
  }
  const std::string login = part(CURLUPART_USER) + part(CURLUPART_PASSWORD, ":");
  return {scheme, login.empty() ? "" : login + '@',
          part(CURLUPART_HOST) + part(CURLUPART_PORT, ":"), part(CURLUPART_PATH),
          part(CURLUPART_QUERY, "?")};
}

std::string PercentEncoded(std::string_view text) {
  // libcurl takes a length of zero for a string that ends in a zero byte.
  if (text.empty()) return {};
  return Own(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size()))).get();
}

std::string PercentEncodedPath(std::string_view path) {
  std::string encoded;
  for (size_t slash = 0; (slash = path.find('/')) != std::string_view::npos;) {
    encoded += PercentEncoded(path.substr(0, slash)) + '/';
    path.remove_prefix(slash + 1);
  }
  return encoded + PercentEncoded(path);
}

std::string PercentDecoded(std::string_view text) {
  if (text.empty()) return {};
  int size = 0;
  const CurlText decoded =
      Own(curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size));
  return {decoded.get(), static_cast<size_t>(size)};
}

}  // namespace tensorhaul::io
