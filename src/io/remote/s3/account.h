#pragma once

#include <optional>
#include <string>

#include "io/remote/s3/aws_settings.h"

namespace tensorhaul::io {

// Where a cloud's buckets are, and who asks for them, as the environment and the user's files say.
class Account {
 public:
  // Errors name `url`.
  static Account OfAmazon(const std::string& url);
  static Account OfGoogle(const std::string& url);

  // Empty for AWS's own.
  const std::string& endpoint() const { return endpoint_; }
  const std::string& region() const { return region_; }
  // Google's service takes neither CRC-32 headers nor S3's conditions on writes.
  bool is_google() const { return is_google_; }

  // Nothing for anonymous access. Keys that a program gives are kept until they are about to
  // expire. Throws if there are none.
  std::optional<AccessKeys> Keys() const;
  // After a server has called them expired. False if there is no way to get others.
  bool Renew(const AccessKeys& refused) const;

 private:
  [[noreturn]] void FailWithoutKeys(std::string_view cause) const;
  ExpiringKeys AskProgram() const;
  std::string cache_key() const { return profile_ + '\n' + process_ + '\n' + files_; }

  std::string url_;
  std::string endpoint_;
  std::string region_;
  bool is_google_ = false;
  bool is_anonymous_ = false;
  AccessKeys keys_;  // If they are given as they are.
  std::string profile_;
  std::string process_;  // The profile's credential_process.
  std::string files_;    // Where the profile was looked for.
};

}  // namespace tensorhaul::io
