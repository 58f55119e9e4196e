#include "remote.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/fail.h"
#include "base/text.h"
#include "harness.h"
#include "io/remote/http/url.h"
#include "io/remote/hub_parsers.h"
#include "io/remote/s3/aws_settings.h"
#include "io/remote/s3/upload.h"

namespace tensorhaul::fuzz {
namespace {

using namespace std::chrono_literals;

void RequireInside(const std::filesystem::path& relative) {
  Require(relative.is_relative() && std::ranges::count(relative, "..") == 0,
          "a path stays in its folder");
}

// An http or https URL.
void WebUrl(const std::string& text, const std::string& /*other*/) {
  Require(io::PercentDecoded(io::PercentEncodedPath(text)) == text, "escaping loses nothing");
  io::PercentDecoded(text);
  Require(WithoutSecrets(text).size() <= text.size(), "hiding secrets adds nothing");
  const io::Url url = io::Url::Parse(text, "the path");
  Require(url.host.find_first_of("/@?#") == std::string::npos, "a host is only a host");
}

// What follows "s3://".
void BucketUrl(const std::string& text, const std::string& /*other*/) {
  const std::string name = io::BucketNameIn("s3://" + text);
  Require(text.starts_with(name) && name.find_first_of("/@:?#") == std::string::npos,
          "a bucket's name can be a part of a URL");
}

// What follows "hf://".
void HubUrl(const std::string& text, const std::string& /*other*/) {
  const io::HubUrl url = io::HubUrl::Parse("hf://" + text);
  Require(("hf://" + text + '/').starts_with(url.root + '/'), "a URL lies under its root");
  for (const std::string& part : {url.owner, url.name, url.revision}) RequireInside(part);
}

// A page of a repository's tree.
void HubTree(const std::string& text, const std::string& /*other*/) {
  std::map<std::string, io::HubFile> files;
  io::AddHubFiles(text, "input", files);
  for (const auto& [path, file] : files) {
    RequireInside(path);
    Require(file.size >= 0, "a file has a size");
  }
}

// The answer to a request for a file's first bytes: its status line and headers, and its body.
void Response(const std::string& text, const std::string& body) {
  io::HttpResponse answer{.body = body};
  for (const std::string_view line : Split(text, "\n")) answer.AddHeaderLine(line);
  Require(answer.pause() >= 0s && answer.pause() <= 5min, "a pause is bounded");
  Require(Contains(answer.header("link"), answer.next_page()), "the next page is the server's");
  if (const auto range = answer.range()) {
    Require(range->start >= 0 && range->start < range->end && range->end <= range->total,
            "a range lies in its file");
  }
  io::HasResult(answer);
  Accepts([&] { throw io::Refusal("input", "read it", answer, io::FieldOf(answer, "Code"), ""); });

  const auto no_request = [](const std::string& /*etag*/) -> io::Call {
    Fail(ErrorKind::kIo, "input", "there is no server");
  };
  const io::SourcePtr file = io::OpenRemote({.name = "input", .get = no_request}, answer);
  if (file == nullptr || answer.status == 416) return;
  Require(
      Accepts([&] { Require(file->ReadString(0, std::ssize(body)) == body, "bytes are kept"); }),
      "a file's first bytes take no other request");
}

// A page of a bucket's listing, and the prefix that was asked for.
void Listing(const std::string& text, const std::string& prefix) {
  io::Listing listing;
  listing.AddPage(text, prefix, "input");
  for (const auto& [name, version] : listing.files) Require(version.size >= 0, "a file has a size");
  for (const std::string& name : listing.folders) Require(!Contains(name, "/"), "a folder is one");
}

// The object by which a rank tells of its upload.
void Upload(const std::string& text, const std::string& /*other*/) {
  const std::string record = io::Upload::FromRecord(text, "input").Record();
  Require(Accepts([&] {
            Require(io::Upload::FromRecord(record, "input").Record() == record, "a record is kept");
          }),
          "a record that we write can be read");
}

// AWS's config or credentials file, and the title of a section.
void Profile(const std::string& text, const std::string& title) {
  io::Profile profile;
  Require(io::ParseSection(text, {&title, 1}, profile) || profile.empty(),
          "keys come only from their section");
  for (const auto& [key, value] : profile) Require(!Contains(value, "\n"), "a value is one line");
}

// What a credential process prints.
void Keys(const std::string& text, const std::string& /*other*/) {
  const auto given = io::ParsePrintedKeys(text, std::chrono::sys_days(2025y / 1 / 1));
  Require(!given || given->renew_at.time_since_epoch() >= 0s, "a time does not wrap around");
}

using Parser = void (*)(const std::string& text, const std::string& other);
constexpr auto kParsers = std::to_array<std::pair<std::string_view, Parser>>({
    {"web", WebUrl},
    {"bucket", BucketUrl},
    {"hub", HubUrl},
    {"tree", HubTree},
    {"response", Response},
    {"listing", Listing},
    {"upload", Upload},
    {"profile", Profile},
    {"keys", Keys},
});

}  // namespace

void Remote(std::string_view input) {
  std::vector<std::string_view> parts = Split(input);
  parts.resize(3);
  for (const auto& [name, parse] : kParsers) {
    if (name == parts[0]) parse(std::string(parts[1]), std::string(parts[2]));
  }
}

}  // namespace tensorhaul::fuzz
