#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "io/remote/http/url.h"
#include "io/remote/remote_source.h"

namespace tensorhaul::io {

// One repository of the Hugging Face hub, at one commit.
class HubRepo {
 public:
  struct File {
    int64_t size = 0;
    bool is_large = false;  // It may lie on another server.
  };
  struct Snapshot {
    std::string commit{};
    std::map<std::string, File> files{};  // By path.
  };

  // Takes hf://[datasets/]org/name[@revision][/path].
  explicit HubRepo(const std::string& url);

  // That URL without its path.
  const std::string& root() const { return root_; }

  // Asks the hub for the revision's commit and files, or the cache if the hub may not be used.
  Snapshot List() const;
  SourcePtr Open(const std::string& commit, const std::string& path, const File& file) const;

 private:
  Snapshot ListCache() const;
  HttpResponse Ask(const std::string& url) const;
  HttpRequest RequestFor(const std::string& url) const;
  RemoteFile Describe(const std::string& commit, const std::string& path, bool is_large) const;

  std::string root_;
  std::string kind_ = "models";
  std::string name_;
  std::string revision_ = "main";
  std::string endpoint_;  // Without a last slash.
  std::string token_;
  std::filesystem::path cache_;  // This repository's folder.
};

}  // namespace tensorhaul::io
