#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "base/text.h"
#include "io/remote/http/url.h"
#include "io/remote/remote_source.h"
#include "io/remote/remote_store.h"
#include "io/remote/stores.h"

namespace tensorhaul::io {
namespace {

// HTTP cannot list a folder, so these names are tried.
constexpr auto kUsualNames =
    std::to_array<std::string_view>({".metadata",
                                     "adapter_config.json",
                                     "adapter_model.safetensors",
                                     "added_tokens.json",
                                     "chat_template.jinja",
                                     "config.json",
                                     "diffusion_pytorch_model.safetensors",
                                     "diffusion_pytorch_model.safetensors.index.json",
                                     "generation_config.json",
                                     "hf_quant_config.json",
                                     "merges.txt",
                                     "model.safetensors",
                                     "model.safetensors.index.json",
                                     "params.json",
                                     "preprocessor_config.json",
                                     "pytorch_model.bin",
                                     "pytorch_model.bin.index.json",
                                     "quant_config.json",
                                     "quantization_config.json",
                                     "quantize_config.json",
                                     "special_tokens_map.json",
                                     "spiece.model",
                                     "tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "vocab.json",
                                     "vocab.txt"});

// A folder's index, or a site's page for all that it lacks.
bool IsWebPage(const HttpResponse& answer) {
  return Lowercase(answer.header("content-type")).starts_with("text/html") &&
         Trimmed(answer.body).starts_with('<');
}

// A signature covers the path as it is spelled, so only what no URL may hold is changed.
std::string EscapedAsByABrowser(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    escaped += c > ' ' && c <= '~' ? std::string(1, c) : PercentEncoded({&c, 1});
  }
  return escaped;
}

class WebStore final : public RemoteStore {
 public:
  explicit WebStore(Url url) : url_(std::move(url)) {}

  std::string root() const { return url_.origin() + url_.path; }

  EntryKind Examine(const std::string& key) const override {
    if (!key.ends_with('/') && Find(key).source != nullptr) return EntryKind::kFile;
    // Asking for a folder takes many requests, so only the user's own path may be one.
    const bool may_be_folder = root().starts_with(key);
    return may_be_folder && !List(key).empty() ? EntryKind::kFolder : EntryKind::kAbsent;
  }

  std::vector<std::string> List(const std::string& key) const override {
    std::vector<std::string> keys;
    keys.reserve(kUsualNames.size());
    for (const std::string_view name : kUsualNames)
      keys.push_back((Location(*this, key) / name).key());
    Expect(keys);
    std::vector<std::string> names;
    std::optional<Error> denial;
    bool admits_absence = false;
    for (size_t i = 0; i < keys.size(); ++i) {
      const Found found = Find(keys[i]);
      if (found.source != nullptr) names.emplace_back(kUsualNames[i]);
      if (!found.refusal) continue;
      if (found.refusal->kind() == ErrorKind::kNotFound) admits_absence = true;
      // Many servers deny every name that starts with a dot.
      if (found.refusal->kind() != ErrorKind::kNotFound && !kUsualNames[i].starts_with('.'))
        denial = found.refusal;
    }
    // A server that tells when a file is missing has those that it denies.
    if (denial && admits_absence && !names.empty()) throw Error(*denial);
    return names;
  }

  SourcePtr Open(const std::string& key) const override {
    const Found found = Find(key);
    if (found.source == nullptr) throw Error(*found.refusal);
    return found.source;
  }

  // Files are pinned only as they are opened, so a writer may have come or gone meanwhile.
  void ReadOneVersion(const std::string& folder,
                      const std::function<void(const Store&)>& read) const override {
    read(*this);
    std::vector<std::string> keys = {(Location(*this, folder) / kReplacingMark).key()};
    std::vector<std::string> etags = {""};
    {
      const std::scoped_lock lock(mutex_);
      for (const auto& [key, found] : found_) {
        if (!key.ends_with(".index.json") || found.source == nullptr) continue;
        keys.push_back(key);
        etags.push_back(found.etag);
      }
    }
    const auto now = std::make_shared<const WebStore>(url_);
    now->Expect(keys);
    if (now->Find(keys[0]).source != nullptr) FailMarked(folder);
    for (size_t i = 1; i < keys.size(); ++i) {
      if (const Found found = now->Find(keys[i]); !found.source || found.etag != etags[i]) {
        Fail(ErrorKind::kIo, folder, "was replaced while it was opened; open it again");
      }
    }
  }

  void Expect(std::span<const std::string> keys) const override {
    std::vector<RemoteFile> files;
    std::vector<Call> calls;
    std::unique_lock lock(mutex_);
    for (const std::string& key : keys) {
      if (!found_.contains(key)) calls.push_back(CallToOpen(files.emplace_back(FileAt(key))));
    }
    lock.unlock();
    Perform(calls);
    lock.lock();
    for (size_t i = 0; i < calls.size(); ++i) {
      found_.try_emplace(files[i].name, Judge(files[i], calls[i].response));
    }
  }

 private:
  struct Found {
    SourcePtr source{};
    std::optional<Error> refusal{};
    std::string etag{};
  };

  Found Find(const std::string& key) const {
    Expect(std::span(&key, 1));
    const std::scoped_lock lock(mutex_);
    return found_.at(key);
  }

  // Servers that hide what they have answer 403 for a file that is missing.
  static Found Judge(const RemoteFile& file, const HttpResponse& answer) {
    if (answer.ok() && IsWebPage(answer)) {
      return {nullptr, Error(ErrorKind::kNotFound, file.name,
                             "this is a web page, and no checkpoint's files lie below it; give the "
                             "address of the file itself, or hf://ORG/NAME for the hub",
                             ENOENT)};
    }
    if (SourcePtr source = OpenRemote(file, answer))
      return {std::move(source), {}, std::string(answer.header("etag"))};
    const bool is_absent = answer.status / 100 == 4 && answer.status != 408 && answer.status != 429;
    if (!is_absent) throw file.explain(answer);
    return {nullptr, file.explain(answer)};
  }

  // The user's part of a key is a URL already. What a file has added to it is plain text.
  std::string UrlOf(const std::string& key) const {
    const std::string own = root();
    const size_t typed = key == own || key.starts_with(own + '/') ? own.size() : own.rfind('/') + 1;
    const size_t start = url_.origin().size();
    std::string path = EscapedAsByABrowser(key.substr(start, typed - start));
    path += PercentEncodedPath(key.substr(std::min(typed, key.size())));
    return fmt::format("{}://{}{}{}{}", url_.scheme, url_.login, url_.host, path, url_.query);
  }

  RemoteFile FileAt(const std::string& key) const {
    const auto get = [key, url = UrlOf(key)](const std::string& /*etag*/) {
      // Some servers answer If-Match with the whole file, so each answer's ETag is compared.
      return Call{.name = key, .prepare = [url] { return HttpRequest{.url = url}; }};
    };
    const auto explain = [key, is_signed = !url_.query.empty()](const HttpResponse& answer) {
      const bool may_have_expired = is_signed && (answer.status == 403 || answer.status == 400);
      const std::string_view otherwise =
          answer.status == 404 ? "if it is a folder, give the URL of its weights or of their index"
                               : "";
      return Refusal(key, "read it", answer, "",
                     may_have_expired ? "if the URL is signed, it may have expired" : otherwise);
    };
    return {key, get, explain};
  }

  Url url_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Found> found_;
};

}  // namespace

Location LocateOnWeb(const std::string& url) {
  const auto store = std::make_shared<const WebStore>(Url::Parse(url, "the path"));
  return {*store, store->root()};
}

}  // namespace tensorhaul::io
