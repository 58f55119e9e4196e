#include "io/remote/hub_repo.h"

#include <algorithm>
#include <cerrno>
#include <mutex>

#include "base/fail.h"
#include "base/json.h"
#include "base/text.h"
#include "io/local/local_store.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostHubFiles = 2'000'000;

fs::path HubHome() {
  const fs::path caches = PathSetting("XDG_CACHE_HOME", "~/.cache");
  return PathSetting("HF_HOME", caches / "huggingface");
}

// Empty if there is no such file.
std::string LineIn(const fs::path& path) {
  const Location file(*MakeLocalStore(), path);
  return file.IsFile() ? std::string(Trimmed(file.Open()->ReadAll(int64_t{64} << 10))) : "";
}

std::string HubToken() {
  if (IsSwitchedOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  const std::string token = Setting("HF_TOKEN");
  return token.empty() ? LineIn(PathSetting("HF_TOKEN_PATH", HubHome() / "token")) : token;
}

bool IsCommit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Error HubRefusal(const std::string& name, const HttpResponse& answer, bool has_token) {
  const std::string_view code = answer.header("x-error-code");
  const std::string_view token = has_token ? "check that your token (HF_TOKEN) may read it"
                                           : "set HF_TOKEN, or run `hf auth login`";
  std::string advice;
  if (code == "GatedRepo") {
    advice = fmt::format("the model is gated: accept its terms on its page, and {}", token);
  } else if (code == "RevisionNotFound") {
    advice = "the repository has no such branch, tag or commit";
  } else if (code == "RepoNotFound" || answer.status == 401 || answer.status == 403) {
    advice = fmt::format("check its name; if it is private or gated, {}", token);
  } else if (answer.status == 429) {
    advice = has_token ? "try again later" : "with HF_TOKEN, the hub allows more requests";
  }
  return Refusal(name, "read it", answer, code, advice);
}

// The signed address of a large file. The hub limits how often it may be asked for one.
struct SignedAddress {
  std::mutex mutex;
  std::string url;
};

}  // namespace

HubRepo::HubRepo(const std::string& url)
    : url_(HubUrl::Parse(url)),
      token_(HubToken()),
      cache_(fs::path(PathSetting("HF_HUB_CACHE", HubHome() / "hub")) /
             fmt::format("{}--{}--{}", url_.kind, url_.owner, url_.name)) {
  const std::string endpoint = Setting("HF_ENDPOINT");
  endpoint_ = endpoint.empty() ? "https://huggingface.co" : endpoint;
  endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
  Url::Parse(endpoint_, "HF_ENDPOINT");
}

HttpRequest HubRepo::RequestFor(const std::string& url) const {
  HttpRequest request{.url = url};
  const Url target = Url::Parse(url, Printable(root()) + ": an address that the hub gave");
  const Url hub = Url::Parse(endpoint_, "HF_ENDPOINT");
  if (hub.scheme == "https" && target.scheme != "https") {
    Fail(ErrorKind::kIo, root(), "the hub redirects it from https to http");
  }
  if (!token_.empty() && target.origin() == hub.origin()) {
    request.headers["authorization"] = "Bearer " + token_;
  }
  return request;
}

HttpResponse HubRepo::Ask(const std::string& url) const {
  HttpResponse answer;
  try {
    answer = Perform({.name = root(), .prepare = [&] { return RequestFor(url); }});
  } catch (const Error& error) {
    if (error.system_error() != EHOSTUNREACH) throw;
    throw Error(error.kind(), "",
                std::string(error.what()) + "; HF_HUB_OFFLINE=1 reads only what is in the cache",
                error.system_error());
  }
  if (!answer.ok()) throw HubRefusal(root(), answer, !token_.empty());
  return answer;
}

HubRepo::Snapshot HubRepo::List() const {
  if (IsSwitchedOn("HF_HUB_OFFLINE")) return ListCache();
  const std::string api =
      fmt::format("{}/api/{}/{}/{}", endpoint_, url_.kind, url_.owner, url_.name);
  const std::string answerer = root() + ": the hub's answer";
  Snapshot snapshot{url_.revision};
  if (!IsCommit(url_.revision)) {
    const Json info =
        Json::Parse(Ask(api + "/revision/" + PercentEncoded(url_.revision)).body, answerer);
    snapshot.commit = info["sha"].AsString().value_or("");
  }
  if (!IsCommit(snapshot.commit)) Fail(ErrorKind::kIo, answerer, "names no commit");
  std::string page = fmt::format("{}/tree/{}?recursive=true", api, snapshot.commit);
  for (size_t pages = 0; !page.empty(); ++pages) {
    if (snapshot.files.size() > kMostHubFiles || pages > kMostHubFiles / 100) {
      Fail(ErrorKind::kUnsupported, root(), "has more than {} files", kMostHubFiles);
    }
    const HttpResponse answer = Ask(page);
    AddHubFiles(answer.body, answerer, snapshot.files);
    page = answer.next_page();
  }
  return snapshot;
}

HubRepo::Snapshot HubRepo::ListCache() const {
  Snapshot snapshot{IsCommit(url_.revision) ? url_.revision
                                            : LineIn(cache_ / "refs" / url_.revision)};
  const fs::path folder = cache_ / "snapshots" / snapshot.commit;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end;
       IsCommit(snapshot.commit) && entry != end; entry.increment(error)) {
    std::error_code is_no_file;
    const auto size = static_cast<int64_t>(entry->file_size(is_no_file));
    if (!is_no_file) snapshot.files[entry->path().lexically_relative(folder)] = {size};
  }
  if (snapshot.files.empty() || error) {
    throw Error(ErrorKind::kNotFound, root(),
                fmt::format("is not in the cache {}, and HF_HUB_OFFLINE is set",
                            Printable(cache_.parent_path().string())),
                ENOENT);
  }
  return snapshot;
}

SourcePtr HubRepo::Open(const std::string& commit, const std::string& path,
                        const HubFile& file) const {
  const Location cached(*MakeLocalStore(), cache_ / "snapshots" / commit / path);
  if (SourcePtr source = cached.IsFile() ? cached.Open() : nullptr) {
    if (source->size() == file.size) return source;
  }
  return OpenRemote(Describe(commit, path, file.is_large), FileVersion{file.size});
}

// The commit pins the file. The hub's mirrors do not all understand If-Match.
RemoteFile HubRepo::Describe(const std::string& commit, const std::string& path,
                             bool is_large) const {
  const std::string name = root() + '/' + path;
  const std::string own = fmt::format("{}/{}{}/{}/resolve/{}/{}", endpoint_,
                                      url_.kind == "models" ? "" : url_.kind + '/', url_.owner,
                                      url_.name, commit, PercentEncodedPath(path));
  const auto explain = [name, has_token = !token_.empty()](const HttpResponse& answer) {
    return HubRefusal(name, answer, has_token);
  };
  const auto repo = std::make_shared<const HubRepo>(*this);
  const auto address = std::make_shared<SignedAddress>();
  // An address that is asked for with a range may be good for that range alone.
  const auto resolve = [=] {
    const auto head = [&] {
      HttpRequest request = repo->RequestFor(own);
      request.method = "HEAD";
      return request;
    };
    const HttpResponse answer =
        Perform({.name = name, .prepare = head, .follows_redirects = false});
    if (!answer.ok() && answer.location.empty()) throw explain(answer);
    return answer.ok() ? own : answer.location;
  };
  const auto get = [=](const std::string& /*etag*/) {
    const auto used = std::make_shared<std::string>();
    const auto prepare = [=] {
      const std::scoped_lock lock(address->mutex);
      if (address->url.empty()) address->url = is_large ? resolve() : own;
      return repo->RequestFor(*used = address->url);
    };
    const auto has_expired = [=, is_first = true](const HttpResponse& answer) mutable {
      if (answer.status != 403 || *used == own || !std::exchange(is_first, false)) return false;
      const std::scoped_lock lock(address->mutex);
      if (address->url == *used) address->url.clear();
      return true;
    };
    return Call{.name = name, .prepare = prepare, .repeats = has_expired};
  };
  return {name, get, explain};
}

}  // namespace tensorhaul::io
