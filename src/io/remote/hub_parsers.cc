#include "io/remote/hub_parsers.h"

#include "base/fail.h"
#include "base/json.h"
#include "base/text.h"
#include "io/remote/http/url.h"
#include "io/store.h"

namespace tensorhaul::io {
namespace {

bool IsRepoNamePart(std::string_view part) {
  return !part.empty() && !part.starts_with('.') && PercentEncoded(part) == part;
}

// Takes the text up to one of `ends` off the front.
std::string_view TakeUntil(std::string_view& text, std::string_view ends) {
  const std::string_view taken = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(taken.size());
  return taken;
}

bool TakePrefix(std::string_view& text, std::string_view prefix) {
  const bool has_it = text.starts_with(prefix);
  if (has_it) text.remove_prefix(prefix.size());
  return has_it;
}

}  // namespace

HubUrl HubUrl::Parse(const std::string& url) {
  HubUrl parsed;
  std::string_view rest = std::string_view(url).substr(url.find("://") + 3);
  if (TakePrefix(rest, "datasets/")) parsed.kind = "datasets";
  parsed.owner = TakeUntil(rest, "/");
  parsed.name = TakePrefix(rest, "/") ? TakeUntil(rest, "@/") : "";
  std::string& revision = parsed.revision;
  if (TakePrefix(rest, "@")) {
    revision.clear();
    for (const std::string_view special : {"refs/pr/", "refs/convert/"}) {
      if (revision.empty() && TakePrefix(rest, special)) revision = special;
    }
    revision += PercentDecoded(TakeUntil(rest, "/"));
  }
  if (!IsRepoNamePart(parsed.owner) || !IsRepoNamePart(parsed.name) || revision.empty() ||
      Contains(revision, "..") || revision.starts_with('/') || revision.starts_with('.')) {
    Fail(ErrorKind::kInvalidArgument, url, "the hub's URLs are hf://ORG/NAME[@REVISION][/PATH]");
  }
  parsed.root = url.substr(0, url.size() - rest.size());
  return parsed;
}

void AddHubFiles(std::string_view page, std::string_view name,
                 std::map<std::string, HubFile>& files) {
  const Json entries = Json::Parse(page, name);
  for (const auto& [key, entry] : entries.members()) {
    if (entry["type"].AsString() != "file") continue;
    const std::string path(entry["path"].AsString().value_or(""));
    CheckStaysInside(path, name);
    const int64_t size = entry["size"].AsInt().value_or(-1);
    if (size < 0) Fail(ErrorKind::kIo, name, "gives no size for {}", Quoted(path));
    files[path] = {size, !entry["lfs"].is_null()};
  }
}

}  // namespace tensorhaul::io
