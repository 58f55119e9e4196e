#pragma once

#include <curl/curl.h>

#include <array>
#include <chrono>
#include <exception>
#include <memory>

#include "io/remote/http/call.h"

namespace tensorhaul::io {

// Makes the attempts of one call, on a multi handle that someone else drives.
class Transfer {
 public:
  Transfer(Call& call, CURLM* multi) : call_(call), multi_(multi) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { Detach(); }

  // Starts an attempt that is due, and gives up one that is too slow.
  void Tend();
  // Takes the end of an attempt. Returns true if the call has its last answer.
  bool Conclude(CURLcode code);

  CURL* handle() const { return easy_.get(); }

 private:
  using Clock = std::chrono::steady_clock;

  void Start();
  void SetHeaders(HttpRequest& request);
  void SetCallbacks();
  void Detach();
  bool IsStraggler() const;
  bool fills_memory() const { return !call_.memory.empty() && call_.response.ok(); }

  void TakeHeader(std::string_view line);
  void CheckAnswer() const;
  void TakeBody(std::string_view bytes);
  size_t GiveBody(std::span<char> out);
  // No exception may pass through libcurl. Returns `size`, or 0 to end the attempt.
  template <typename Step>
  size_t Guarded(size_t size, const Step& step);

  void Follow();
  // Plans another attempt, unless this was the last of `most`.
  bool Retry(int64_t most);
  void RetryOrFail(int64_t most, std::string_view cause, int error);

  Call& call_;
  CURLM* multi_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy_{nullptr, curl_easy_cleanup};
  std::exception_ptr failure_;

  std::string url_;          // Of this attempt.
  std::string redirect_to_;  // Where the next goes, if not to the call's own URL.
  std::span<const std::byte> body_;
  size_t sent_ = 0;
  int64_t received_ = 0;  // Into the call's memory, by all attempts.
  int64_t received_before_ = 0;
  int64_t attempts_ = 1;
  int64_t failures_ = 0;  // Since the last progress.
  int redirects_ = 0;
  bool has_straggled_ = false;
  Clock::duration patience_{};
  Clock::time_point start_at_{};  // When this attempt began, or the next will.
  Clock::time_point last_heard_{};
};

}  // namespace tensorhaul::io
