#pragma once

#include <chrono>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "io/remote/http/call.h"

namespace tensorhaul::io {

struct AccessKeys {
  std::string id{};
  std::string secret{};
  std::string session_token{};
};

// Adds AWS's signature, version 4, to headers that have "host", and signs them all. `path` and
// `query` must be escaped, and the query sorted, as they are sent. The body is not signed.
void Sign(std::string_view method, std::string_view path, std::string_view query,
          const AccessKeys& keys, std::string_view region,
          std::chrono::system_clock::time_point now, HttpHeaders& headers);

std::string Sha256InHex(std::string_view text);
// As headers have them: in base64.
std::string Crc32Header(std::span<const std::byte> bytes);
std::string Md5Header(std::span<const std::byte> bytes);

}  // namespace tensorhaul::io
