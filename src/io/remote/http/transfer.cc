#include "io/remote/http/transfer.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <random>

#include "base/fail.h"
#include "base/text.h"
#include "io/remote/http/url.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

using namespace std::chrono_literals;

constexpr int kMostRedirects = 10;
constexpr size_t kMostRefusalBytes = size_t{64} << 10;
// A host that does not answer at all is more often mistyped than busy.
constexpr int64_t kAttemptsWithoutAnswer = 4;
constexpr long kSocketBufferBytes = long{512} << 10;

// How long the last reads of a megabyte or more took, in milliseconds; 0 before the first.
std::atomic<int64_t> usual_read_time = 0;

// libcurl reads no variable for it, and its own path is that of the machine that built it.
std::string CertificatesFile(const HttpRequest& request) {
  if (!request.certificates_file.empty()) return request.certificates_file;
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (std::string path = Setting(name); !path.empty()) return path;
  }
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return {};
}

bool IsBusy(int status) {
  return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

std::chrono::milliseconds BackOff(int64_t failures) {
  const int64_t longest = std::min<int64_t>(int64_t{50} << std::min<int64_t>(failures, 10), 10'000);
  std::random_device random;
  return std::chrono::milliseconds(std::uniform_int_distribution(longest / 2, longest)(random));
}

}  // namespace

void Transfer::Tend() {
  const Clock::time_point now = Clock::now();
  if (easy_ == nullptr) {
    if (now >= start_at_) Start();
  } else if (now - last_heard_ > patience_) {
    Detach();
    RetryOrFail(kAttemptsWithoutAnswer,
                fmt::format("the server was silent for {} s (TENSORHAUL_TIMEOUT)", patience_ / 1s),
                ETIMEDOUT);
  } else if (IsStraggler()) {
    has_straggled_ = true;
    Detach();
    Start();
  }
}

// A few reads take far longer than the rest. Those go on from where they are, on a new connection.
bool Transfer::IsStraggler() const {
  const std::chrono::milliseconds usual(usual_read_time);
  return !call_.memory.empty() && !has_straggled_ && usual > 0ms &&
         received_ < std::ssize(call_.memory) &&
         Clock::now() - start_at_ > std::max<Clock::duration>(1s, 5 * usual);
}

void Transfer::Start() {
  HttpRequest request = call_.prepare();
  url_ = request.url;
  if (!redirect_to_.empty()) {
    url_ = std::exchange(redirect_to_, {});
    if (Url::Parse(url_, "").origin() != Url::Parse(request.url, "").origin()) {
      request.headers.erase("authorization");
    }
  }
  easy_.reset(curl_easy_init());
  if (easy_ == nullptr) throw std::bad_alloc();
  call_.response = {.attempts = attempts_};
  body_ = request.body;
  sent_ = 0;
  received_before_ = received_;
  error_text_[0] = '\0';
  patience_ = PatienceWithSilence();
  start_at_ = last_heard_ = Clock::now();

  CURL* const easy = easy_.get();
  curl_easy_setopt(easy, CURLOPT_URL, url_.c_str());
  curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  curl_easy_setopt(easy, CURLOPT_NOBODY, request.method == "HEAD" ? 1L : 0L);
  if (request.method == "PUT" || request.method == "POST") {
    curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(body_.size()));
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, kSocketBufferBytes);
  }
  // Several connections carry more than HTTP/2 does over one.
  curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(easy, CURLOPT_FRESH_CONNECT, has_straggled_ ? 1L : 0L);
  curl_easy_setopt(
      easy, CURLOPT_BUFFERSIZE,
      call_.memory.size() > kSocketBufferBytes ? kSocketBufferBytes : long{CURL_MAX_WRITE_SIZE});
  curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(easy, CURLOPT_USERAGENT, "tensorhaul/" TENSORHAUL_VERSION);
  curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, error_text_.data());
  if (const std::string file = url_.starts_with("https") ? CertificatesFile(request) : "";
      !file.empty()) {
    curl_easy_setopt(easy, CURLOPT_CAINFO, file.c_str());
    // With a folder of certificates too, libcurl would parse the file for each connection.
    curl_easy_setopt(easy, CURLOPT_CAPATH, nullptr);
  }
  SetHeaders(request);
  SetCallbacks();
  if (curl_multi_add_handle(multi_, easy) != CURLM_OK) throw std::bad_alloc();
}

void Transfer::SetHeaders(HttpRequest& request) {
  // Ranges would count the compressed bytes. An empty value removes a header of libcurl's own.
  request.headers.insert({{"accept-encoding", "identity"}, {"expect", ""}});
  if (!call_.memory.empty()) {
    request.headers["range"] = fmt::format("bytes={}-{}", call_.offset + received_,
                                           call_.offset + std::ssize(call_.memory) - 1);
  }
  headers_.reset();
  for (const auto& [name, value] : request.headers) {
    if (value.find_first_of(std::string_view("\r\n\0", 3)) != std::string::npos) {
      Fail(ErrorKind::kInvalidArgument, call_.name, "the value for the header {} has a line break",
           Quoted(name));
    }
    curl_slist* const longer =
        curl_slist_append(headers_.get(), fmt::format("{}: {}", name, value).c_str());
    if (longer == nullptr) throw std::bad_alloc();
    if (headers_ == nullptr) headers_.reset(longer);
  }
  curl_easy_setopt(easy_.get(), CURLOPT_HTTPHEADER, headers_.get());
}

template <typename Step>
size_t Transfer::Guarded(size_t size, const Step& step) {
  try {
    last_heard_ = Clock::now();
    step();
    return size;
  } catch (...) {
    failure_ = std::current_exception();
    return 0;
  }
}

void Transfer::SetCallbacks() {
  const curl_write_callback on_header = [](char* data, size_t, size_t size, void* pointer) {
    auto* const self = static_cast<Transfer*>(pointer);
    return self->Guarded(size, [&] { self->TakeHeader({data, size}); });
  };
  const curl_write_callback on_body = [](char* data, size_t, size_t size, void* pointer) {
    auto* const self = static_cast<Transfer*>(pointer);
    return self->Guarded(size, [&] { self->TakeBody({data, size}); });
  };
  const curl_read_callback on_room = [](char* out, size_t, size_t size, void* self) {
    return static_cast<Transfer*>(self)->GiveBody({out, size});
  };
  // libcurl starts again by itself if a kept connection has been closed.
  const curl_seek_callback on_rewind = [](void* self, curl_off_t offset, int) {
    static_cast<Transfer*>(self)->sent_ = offset;
    return CURL_SEEKFUNC_OK;
  };
  CURL* const easy = easy_.get();
  curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_room);
  curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_rewind);
  for (const CURLoption option :
       {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA}) {
    curl_easy_setopt(easy, option, this);
  }
}

void Transfer::Detach() {
  if (easy_ != nullptr) curl_multi_remove_handle(multi_, easy_.get());
  easy_.reset();
}

void Transfer::TakeHeader(std::string_view line) {
  call_.response.AddHeaderLine(line);
  if (Trimmed(line).empty() && call_.response.ok()) CheckAnswer();
}

void Transfer::CheckAnswer() const {
  const HttpResponse& response = call_.response;
  const std::string encoding = Lowercase(response.header("content-encoding"));
  if (!encoding.empty() && encoding != "identity" && encoding != "aws-chunked") {
    Fail(ErrorKind::kUnsupported, call_.name,
         "the server sends it with the encoding {}; store it without one", Quoted(encoding));
  }
  if (call_.check) call_.check(response);
  if (call_.memory.empty()) return;
  const int64_t start = call_.offset + received_;
  const int64_t end = call_.offset + std::ssize(call_.memory);
  if (response.status != 206) {
    if (start == 0 && ParseCount(response.header("content-length")) == end) return;
    Fail(ErrorKind::kIo, call_.name,
         "the server answers a request for a range with HTTP {} and the whole file; serve it from "
         "one that supports ranges, or download it",
         response.status);
  }
  if (const auto range = response.range(); !range || range->start != start || range->end != end) {
    Fail(ErrorKind::kIo, call_.name, "the server was asked for bytes {} to {}, but sends {}", start,
         end - 1, Quoted(response.header("content-range")));
  }
}

void Transfer::TakeBody(std::string_view bytes) {
  std::string& body = call_.response.body;
  if (!call_.response.ok()) {
    body += bytes.substr(0, kMostRefusalBytes - body.size());
    return;
  }
  const bool is_range = !call_.memory.empty();
  const int64_t most = is_range ? std::ssize(call_.memory) : call_.most_body_bytes;
  if (std::ssize(bytes) > most - (is_range ? received_ : std::ssize(body))) {
    Fail(ErrorKind::kIo, call_.name, "the server sends more than the {} bytes that are expected",
         most);
  }
  if (is_range) {
    std::memcpy(&call_.memory[received_], bytes.data(), bytes.size());
    received_ += std::ssize(bytes);
  } else {
    body += bytes;
  }
}

size_t Transfer::GiveBody(std::span<char> out) {
  last_heard_ = Clock::now();
  const size_t size = std::min(out.size(), body_.size() - sent_);
  if (size > 0) std::memcpy(out.data(), &body_[sent_], size);
  sent_ += size;
  return size;
}

bool Transfer::Conclude(CURLcode code) {
  HttpResponse& response = call_.response;
  const char* location = nullptr;
  curl_easy_getinfo(easy_.get(), CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr) response.location = location;
  Detach();
  if (failure_) std::rethrow_exception(failure_);
  if (fills_memory() && received_ == std::ssize(call_.memory)) {
    if (received_ - received_before_ < int64_t{1} << 20) return true;
    const int64_t took = 1 + ((Clock::now() - start_at_) / 1ms);
    const int64_t usual = usual_read_time;
    usual_read_time = usual > 0 ? ((7 * usual) + took + 7) / 8 : took;
    return true;
  }
  const std::string cause =
      Printable(error_text_[0] != '\0' ? error_text_.data() : curl_easy_strerror(code));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    Fail(ErrorKind::kIo, call_.name,
         "cannot verify the server: {}; SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE, names the "
         "certificates to trust",
         cause);
  }
  if (code != CURLE_OK || fills_memory()) {
    const bool is_unreachable = code == CURLE_COULDNT_CONNECT || code == CURLE_URL_MALFORMAT ||
                                code == CURLE_COULDNT_RESOLVE_HOST ||
                                code == CURLE_COULDNT_RESOLVE_PROXY;
    RetryOrFail(is_unreachable ? kAttemptsWithoutAnswer : MostAttempts(),
                code != CURLE_OK ? cause : "the answer ends early",
                is_unreachable ? EHOSTUNREACH : EIO);
    return false;
  }
  if (call_.follows_redirects && !response.location.empty()) {
    Follow();
    return false;
  }
  const bool repeats = IsBusy(response.status) || (call_.repeats && call_.repeats(response));
  return !repeats || !Retry(MostAttempts());
}

void Transfer::Follow() {
  const Url target = Url::Parse(call_.response.location, Printable(call_.name) + ": its redirect");
  if (++redirects_ > kMostRedirects || (url_.starts_with("https") && target.scheme != "https")) {
    Fail(ErrorKind::kIo, call_.name, "the server redirects it {}",
         redirects_ > kMostRedirects ? "too often" : "from https to http");
  }
  redirect_to_ = call_.response.location;
}

bool Transfer::Retry(int64_t most) {
  if (received_ > received_before_) failures_ = 0;
  if (++failures_ >= std::min(most, MostAttempts())) return false;
  ++attempts_;
  redirects_ = 0;
  start_at_ = Clock::now() + BackOff(failures_) + call_.response.pause();
  return true;
}

void Transfer::RetryOrFail(int64_t most, std::string_view cause, int error) {
  if (Retry(most)) return;
  throw Error(
      ErrorKind::kIo, call_.name,
      fmt::format("the request to {} failed, after {} attempts: {}",
                  Printable(Url::Parse(url_, "the server's address").host), attempts_, cause),
      error);
}

}  // namespace tensorhaul::io
