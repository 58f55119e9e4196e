#include "io/remote/s3/bucket.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "io/remote/http/url.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

constexpr size_t kMostListed = 2'000'000;

constexpr auto kAdvice = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"AccessDenied",
     "check the keys' rights; without the right to list, a missing file looks so too"},
    {"AuthorizationHeaderMalformed", "set AWS_REGION to the bucket's region"},
    {"ExpiredToken", "the keys have expired; renew them"},
    {"InvalidAccessKeyId", "the server does not know the key; check it, and the endpoint"},
    {"InvalidToken", "the session token does not belong to the keys; renew them"},
    {"NoSuchBucket", "check the bucket's name, and the endpoint"},
    {"PermanentRedirect", "set AWS_REGION to the bucket's region"},
    {"RequestTimeTooSkewed", "set this machine's clock"},
    {"SignatureDoesNotMatch", "check the secret key"},
    {"SlowDown", "lower TENSORHAUL_REQUESTS, or raise TENSORHAUL_ATTEMPTS"},
});

// It will be a part of a host's name.
bool IsHostLabel(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string_view::npos;
}

bool IsPassingError(std::string_view code) {
  return code == "InternalError" || code == "SlowDown" || code == "RequestTimeout" ||
         code == "ServiceUnavailable" || code == "BadDigest" || code == "IncompleteBody";
}

}  // namespace

std::string BucketNameIn(const std::string& url) {
  const size_t start = url.find("://") + 3;
  std::string name = url.substr(start, url.find('/', start) - start);
  if (name.empty() || name.starts_with('.') || PercentEncoded(name) != name) {
    // What stands there may be a pair of keys.
    Fail(ErrorKind::kInvalidArgument, "",
         "a URL that starts with {} must go on with a bucket's name", url.substr(0, start));
  }
  return name;
}

Bucket::Bucket(const std::string& url)
    : name_(BucketNameIn(url)),
      account_(Lowercase(url).starts_with("gs:") ? Account::OfGoogle(url) : Account::OfAmazon(url)),
      takes_crc32_(!account_.is_google() &&
                   Lowercase(Setting("AWS_REQUEST_CHECKSUM_CALCULATION")) != "when_required"),
      region_(account_.region()) {
  root_ = url.substr(0, url.find("://") + 3) + name_ + '/';
  if (account_.endpoint().empty() && !IsHostLabel(region_)) {
    Fail(ErrorKind::kInvalidArgument, url, "{} is not a region of AWS", Quoted(region_));
  }
}

HttpRequest Bucket::Prepare(const S3Request& request, std::string& region, AccessKeys& keys) const {
  {
    const std::scoped_lock lock(mutex_);
    region = region_;
  }
  Url url{"https", "",
          fmt::format("s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "")};
  if (!account_.endpoint().empty()) url = Url::Parse(account_.endpoint(), "the S3 endpoint");
  url.path.erase(url.path.find_last_not_of('/') + 1);
  // A dotted name would not match AWS's certificate.
  if (account_.endpoint().empty() && IsHostLabel(name_)) {
    url.host = name_ + '.' + url.host;
  } else {
    url.path += '/' + name_;
  }
  if (!request.path.empty() || url.path.empty()) url.path += '/' + PercentEncodedPath(request.path);
  std::string query;
  for (const auto& [name, value] : request.query) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, PercentEncoded(value));
  }
  HttpRequest prepared{request.method, url.origin() + url.path + (query.empty() ? "" : '?' + query),
                       request.headers, request.body};
  if (!account_.is_google()) prepared.certificates_file = Setting("AWS_CA_BUNDLE");
  prepared.headers["host"] = url.host;
  if (const std::optional<AccessKeys> found = account_.Keys()) {
    keys = *found;
    Sign(request.method, url.path, query, keys, region, std::chrono::system_clock::now(),
         prepared.headers);
  }
  return prepared;
}

bool Bucket::MovesToRegion(const HttpResponse& answer, const std::string& tried) const {
  std::string right(answer.header("x-amz-bucket-region"));
  if (right.empty()) right = FieldOf(answer, "Region");
  if (right == tried || !IsHostLabel(right)) return false;
  const std::scoped_lock lock(mutex_);
  region_ = right;
  return true;
}

Call Bucket::CallFor(S3Request request) const {
  struct Attempt {
    S3Request request;
    std::string region{};
    AccessKeys keys{};
    bool has_renewed = false;
  };
  const auto prefix = request.query.find("prefix");
  Call call{.name = root_ + (prefix != request.query.end() ? prefix->second : request.path),
            .follows_redirects = false};
  const auto last = std::make_shared<Attempt>(Attempt{std::move(request)});
  const auto self = shared_from_this();
  call.prepare = [self, last] { return self->Prepare(last->request, last->region, last->keys); };
  call.repeats = [self, last](const HttpResponse& answer) {
    // Only a POST may hide an error in a success. A file may hold any text.
    if (answer.ok() && last->request.method != "POST") return false;
    const std::string code = FieldOf(answer, "Code");
    if (code == "ExpiredToken" || code == "TokenRefreshRequired") {
      return !std::exchange(last->has_renewed, true) && self->account_.Renew(last->keys);
    }
    const bool is_cut = answer.ok() && code.empty() && !HasResult(answer);
    return is_cut || IsPassingError(code) ||
           (!answer.ok() && self->MovesToRegion(answer, last->region));
  };
  return call;
}

// The rest of a refusal may repeat the request, with its token, so only the code is shown.
Error Bucket::Explain(const std::string& name, std::string_view action,
                      const HttpResponse& answer) const {
  const std::string code = FieldOf(answer, "Code");
  const auto* const row =
      std::ranges::find(kAdvice, code, [](const auto& one) { return one.first; });
  std::string_view advice = row != kAdvice.end() ? row->second : "";
  if (takes_crc32_ && action == "write it" &&
      (code == "NotImplemented" || code == "InvalidArgument")) {
    advice = "if the server knows no CRC-32, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required";
  }
  if (action == "remove it" && code == "AccessDenied")
    advice = "a writer needs the right to delete";
  HttpResponse shown{.status = answer.status, .attempts = answer.attempts};
  Error error = Refusal(name, action, shown, code, advice);
  // A run's missing bucket must not pass for a run that has not begun.
  return code == "NoSuchBucket" ? Error(error.kind(), "", error.what(), ENXIO) : error;
}

HttpResponse Bucket::Send(S3Request request, std::string_view action) const {
  const std::string name = root_ + request.path;
  const bool answers_in_xml = request.method == "POST";
  HttpResponse answer = Perform(CallFor(std::move(request)));
  if (answers_in_xml ? !HasResult(answer) : !answer.ok()) throw Explain(name, action, answer);
  return answer;
}

void Bucket::Remove(std::span<const std::string> paths) const {
  std::vector<Call> calls;
  calls.reserve(paths.size());
  for (const std::string& path : paths) calls.push_back(CallFor({"DELETE", path}));
  Perform(calls);
  for (const Call& call : calls) {
    const HttpResponse& answer = call.response;
    if (!answer.ok() && answer.status != 404) throw Explain(call.name, "remove it", answer);
  }
}

RemoteFile Bucket::FileAt(const std::string& path) const {
  const auto self = shared_from_this();
  const auto get = [self, path](const std::string& etag) {
    S3Request request{.path = path};
    if (!etag.empty() && !etag.starts_with("W/")) request.headers["if-match"] = etag;
    return self->CallFor(std::move(request));
  };
  const auto explain = [self, path](const HttpResponse& answer) {
    return self->Explain(self->root_ + path, "read it", answer);
  };
  return {root_ + path, get, explain};
}

Call Bucket::CallToList(const std::string& prefix, bool is_deep, const std::string& token) const {
  S3Request request{.query = {{"encoding-type", "url"}, {"list-type", "2"}, {"prefix", prefix}}};
  if (!is_deep) request.query["delimiter"] = "/";
  if (!token.empty()) request.query["continuation-token"] = token;
  return CallFor(std::move(request));
}

Listing Bucket::ListFrom(HttpResponse first, const std::string& prefix, bool is_deep) const {
  const std::string name = root_ + prefix;
  Listing listing;
  std::set<std::string> tokens;
  for (HttpResponse answer = std::move(first);;) {
    if (!answer.ok()) throw Explain(name, "list it", answer);
    const std::optional<std::string> token = listing.AddPage(answer.body, prefix, name);
    if (!token) return listing;
    if (token->empty() || !tokens.insert(*token).second ||
        listing.files.size() + listing.folders.size() + tokens.size() > kMostListed) {
      Fail(ErrorKind::kIo, name, "the listing does not end, or has more than {} keys", kMostListed);
    }
    answer = Perform(CallToList(prefix, is_deep, *token));
  }
}

Listing Bucket::List(const std::string& prefix, bool is_deep) const {
  return ListFrom(Perform(CallToList(prefix, is_deep)), prefix, is_deep);
}

}  // namespace tensorhaul::io
