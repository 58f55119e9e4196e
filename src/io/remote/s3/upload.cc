#include "io/remote/s3/upload.h"

#include <pugixml.hpp>
#include <sstream>

#include "base/fail.h"
#include "io/remote/http/url.h"

namespace tensorhaul::io {
namespace {

constexpr std::string_view kCrc32Header = "x-amz-checksum-crc32";

}  // namespace

std::string Upload::Record() const {
  Json listed = Json::Array();
  for (const auto& [etag, crc32] : parts) {
    listed.Append(Json::Object().Set("etag", Json::String(etag)).Set("crc32", Json::String(crc32)));
  }
  return Json::Object()
      .Set("path", Json::String(PercentEncodedPath(path)))
      .Set("id", Json::String(id))
      .Set("parts", std::move(listed))
      .Set("is_finished", Json::Bool(is_finished))
      .Dump();
}

Upload Upload::FromRecord(std::string_view text, std::string_view name) {
  const auto text_of = [](const Json& value) { return std::string(value.AsString().value_or("")); };
  const Json record = Json::Parse(text, name);
  Upload upload{PercentDecoded(text_of(record["path"])), text_of(record["id"])};
  for (const auto& [key, part] : record["parts"].members()) {
    upload.parts.push_back({text_of(part["etag"]), text_of(part["crc32"])});
  }
  upload.is_finished = record["is_finished"].AsBool().value_or(false);
  if (upload.id.empty()) Fail(ErrorKind::kCorrupt, name, "names no upload");
  return upload;
}

void Upload::Start(const Bucket& bucket, const std::string& output) {
  S3Request request{"POST", path, {{"uploads", ""}}, {{std::string(kOutputHeader), output}}};
  if (bucket.takes_crc32()) request.headers["x-amz-checksum-algorithm"] = "CRC32";
  id = FieldOf(bucket.Send(std::move(request), "write it"), "UploadId");
  if (id.empty()) Fail(ErrorKind::kIo, bucket.root() + path, "the server gave its upload no ID");
}

Upload::Part Upload::SendPart(const Bucket& bucket, int64_t index,
                              std::span<const std::byte> bytes) const {
  S3Request request = RequestToPut(bucket, path, bytes);
  request.query = {{"partNumber", std::to_string(index + 1)}, {"uploadId", id}};
  Part part{.crc32 = bucket.takes_crc32() ? request.headers.find(kCrc32Header)->second : ""};
  part.etag = bucket.Send(std::move(request), "write it").header("etag");
  if (part.etag.empty())
    Fail(ErrorKind::kIo, bucket.root() + path, "the server gave a part no ETag");
  return part;
}

S3Request Upload::RequestToComplete(const Bucket& bucket, const std::string& output,
                                    std::string& body) const {
  if (id.empty()) {
    S3Request request = RequestToPut(bucket, path, AsBytes(held));
    request.headers.emplace(kOutputHeader, output);
    return request;
  }
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
  for (size_t i = 0; i < parts.size(); ++i) {
    pugi::xml_node part = root.append_child("Part");
    part.append_child("PartNumber").text() = i + 1;
    part.append_child("ETag").text() = parts[i].etag.c_str();
    if (!parts[i].crc32.empty()) part.append_child("ChecksumCRC32").text() = parts[i].crc32.c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  body = text.str();
  return {"POST", path, {{"uploadId", id}}, {{"content-type", "application/xml"}}, AsBytes(body)};
}

S3Request RequestToPut(const Bucket& bucket, std::string path, std::span<const std::byte> bytes) {
  S3Request request{.method = "PUT", .path = std::move(path), .body = bytes};
  if (bucket.takes_crc32()) {
    request.headers.emplace(kCrc32Header, Crc32Header(bytes));
  } else {
    request.headers["content-md5"] = Md5Header(bytes);
  }
  return request;
}

}  // namespace tensorhaul::io
