#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "io/remote/s3/bucket.h"

namespace tensorhaul::io {

// The header that names the output to which an object belongs.
inline constexpr std::string_view kOutputHeader = "x-amz-meta-tensorhaul-output";

// A file that does not show until it is completed: parts in the bucket, or a small one in memory.
struct Upload {
  struct Part {
    std::string etag{};
    std::string crc32{};  // Empty if the part was sent with an MD5.
  };

  std::string path{};
  std::string id{};  // Empty if it is in memory.
  std::vector<Part> parts{};
  std::string held{};
  bool is_finished = false;

  // How another process hears of one that has an ID.
  std::string Record() const;
  static Upload FromRecord(std::string_view text, std::string_view name);

  // These take the name of the output.
  void Start(const Bucket& bucket, const std::string& output);
  // Makes it show. `body` is used while the call runs.
  S3Request RequestToComplete(const Bucket& bucket, const std::string& output,
                              std::string& body) const;

  Part SendPart(const Bucket& bucket, int64_t index, std::span<const std::byte> bytes) const;
  S3Request RequestToAbort() const { return {"DELETE", path, {{"uploadId", id}}}; }
};

// A PUT that the server checks.
S3Request RequestToPut(const Bucket& bucket, std::string path, std::span<const std::byte> bytes);

}  // namespace tensorhaul::io
