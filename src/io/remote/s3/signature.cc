#include "io/remote/s3/signature.h"

#include <endian.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <array>
#include <ctime>

#include "base/crc.h"
#include "base/fail.h"
#include "io/source.h"

namespace tensorhaul::io {
namespace {

constexpr std::string_view kAlgorithm = "AWS4-HMAC-SHA256";

const unsigned char* AsOctets(const void* data) { return static_cast<const unsigned char*>(data); }

std::string Digest(const EVP_MD* kind, std::span<const std::byte> bytes) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> out{};
  unsigned size = 0;
  if (EVP_Digest(bytes.data(), bytes.size(), out.data(), &size, kind, nullptr) != 1) {
    Fail(ErrorKind::kUnsupported, "", "OpenSSL cannot compute {}", EVP_MD_name(kind));
  }
  return {out.begin(), out.begin() + size};
}

std::string Hmac(std::string_view key, std::string_view text) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> out{};
  unsigned size = 0;
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), AsOctets(text.data()),
           text.size(), out.data(), &size) == nullptr) {
    Fail(ErrorKind::kUnsupported, "", "OpenSSL cannot compute an HMAC");
  }
  return {out.begin(), out.begin() + size};
}

std::string InHex(std::string_view bytes) {
  std::string hex;
  for (const char byte : bytes) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return hex;
}

std::string InBase64(std::span<const std::byte> digest) {
  std::array<unsigned char, size_t{2} * EVP_MAX_MD_SIZE> out{};
  const int size =
      EVP_EncodeBlock(out.data(), AsOctets(digest.data()), static_cast<int>(digest.size()));
  return {out.begin(), out.begin() + size};
}

std::string Timestamp(std::chrono::system_clock::time_point now) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ", gmtime_r(&seconds, &parts))};
}

}  // namespace

void Sign(std::string_view method, std::string_view path, std::string_view query,
          const AccessKeys& keys, std::string_view region,
          std::chrono::system_clock::time_point now, HttpHeaders& headers) {
  const std::string time = Timestamp(now);
  const std::string day = time.substr(0, time.find('T'));
  headers["x-amz-date"] = time;
  const std::string& payload = headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD";
  if (!keys.session_token.empty()) headers["x-amz-security-token"] = keys.session_token;
  std::string lines;
  std::string names;
  for (const auto& [name, value] : headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += (names.empty() ? "" : ";") + name;
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", method, path, query, lines, names, payload);
  const std::string scope = fmt::format("{}/{}/s3/aws4_request", day, region);
  const std::string key =
      Hmac(Hmac(Hmac(Hmac("AWS4" + keys.secret, day), region), "s3"), "aws4_request");
  const std::string signature =
      Hmac(key, fmt::format("{}\n{}\n{}\n{}", kAlgorithm, time, scope, Sha256InHex(canonical)));
  headers["authorization"] = fmt::format("{} Credential={}/{}, SignedHeaders={}, Signature={}",
                                         kAlgorithm, keys.id, scope, names, InHex(signature));
}

std::string Sha256InHex(std::string_view text) {
  return InHex(Digest(EVP_sha256(), AsBytes(text)));
}

std::string Crc32Header(std::span<const std::byte> bytes) {
  const uint32_t crc = htobe32(Crc32(bytes));
  return InBase64(std::as_bytes(std::span(&crc, 1)));
}

std::string Md5Header(std::span<const std::byte> bytes) {
  return InBase64(AsBytes(Digest(EVP_md5(), bytes)));
}

}  // namespace tensorhaul::io
