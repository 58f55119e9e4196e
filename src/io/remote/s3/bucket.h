#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "io/remote/remote_source.h"
#include "io/remote/s3/account.h"
#include "io/remote/s3/answers.h"

namespace tensorhaul::io {

struct S3Request {
  std::string method = "GET";
  std::string path{};  // The object's key, without the bucket.
  std::map<std::string, std::string> query{};
  HttpHeaders headers{};
  std::span<const std::byte> body{};  // It must outlive the call.
};

// The bucket in a URL that has "://".
std::string BucketNameIn(const std::string& url);

// Speaks S3's protocol to one bucket. Any number of threads may use it at once.
class Bucket : public std::enable_shared_from_this<Bucket> {
 public:
  // Takes the URL of anything in it.
  explicit Bucket(const std::string& url);

  // "s3://name/"
  const std::string& root() const { return root_; }
  bool takes_conditions() const { return !account_.is_google(); }
  // If not, uploads carry an MD5.
  bool takes_crc32() const { return takes_crc32_; }

  Call CallFor(S3Request request) const;
  Error Explain(const std::string& name, std::string_view action, const HttpResponse& answer) const;
  // These throw unless all succeed.
  HttpResponse Send(S3Request request, std::string_view action) const;
  void Remove(std::span<const std::string> paths) const;

  RemoteFile FileAt(const std::string& path) const;

  // Without `is_deep`, what lies in subfolders is only named by them.
  Call CallToList(const std::string& prefix, bool is_deep, const std::string& token = "") const;
  // Goes on from the answer to such a call.
  Listing ListFrom(HttpResponse first, const std::string& prefix, bool is_deep) const;
  Listing List(const std::string& prefix, bool is_deep) const;

 private:
  HttpRequest Prepare(const S3Request& request, std::string& region, AccessKeys& keys) const;
  bool MovesToRegion(const HttpResponse& answer, const std::string& tried) const;

  std::string root_;
  std::string name_;
  Account account_;
  bool takes_crc32_;
  mutable std::mutex mutex_;
  mutable std::string region_;
};

}  // namespace tensorhaul::io
