#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "io/remote/http/response.h"
#include "tensorhaul/error.h"

namespace tensorhaul::io {

struct HttpRequest {
  std::string method = "GET";
  std::string url{};
  // "authorization" is sent to the URL's own origin, and never along a redirect to another.
  HttpHeaders headers{};
  std::span<const std::byte> body{};
  std::string certificates_file{};  // If empty, the system's.
};

// A request with all its attempts.
struct Call {
  std::string name{};  // What messages call it. It holds no secret.
  // It is called for each attempt, so that each can be signed anew.
  std::function<HttpRequest()> prepare{};
  // If there is memory, it is filled with the bytes from `offset` on, and a broken body is resumed.
  int64_t offset = 0;
  std::span<std::byte> memory{};
  // A longer body is an error, unless it goes to `memory`.
  int64_t most_body_bytes = int64_t{64} << 20;
  bool follows_redirects = true;
  // Sees a successful answer's headers before its body is taken, and may throw.
  std::function<void(const HttpResponse&)> check{};
  // Whether an answer that would be the last is worth another attempt.
  std::function<bool(const HttpResponse&)> repeats{};

  HttpResponse response{};
};

// Connections are kept for the next calls while one of these lives. They take descriptors, which
// the host may need.
class ConnectionUser {
 public:
  ConnectionUser();
  ConnectionUser(const ConnectionUser&) = delete;
  ConnectionUser& operator=(const ConnectionUser&) = delete;
  ~ConnectionUser();
};

// Runs the calls, many at once, until each has its last answer. That may be a refusal. It throws
// if a server cannot be reached, or breaks the protocol.
void Perform(std::span<Call> calls);
HttpResponse Perform(Call call);

// "name: cannot <action>: HTTP 403 <code>; <advice>", of the kind that the status suggests.
Error Refusal(std::string_view name, std::string_view action, const HttpResponse& response,
              std::string_view code, std::string_view advice);

}  // namespace tensorhaul::io
