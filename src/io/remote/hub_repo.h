#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "io/remote/http/url.h"
#include "io/remote/hub_parsers.h"
#include "io/remote/remote_source.h"

namespace tensorhaul::io {

// One repository of the Hugging Face hub, at one commit.
class HubRepo {
 public:
  struct Snapshot {
    std::string commit{};
    std::map<std::string, HubFile> files{};  // By path.
  };

  explicit HubRepo(const std::string& url);

  // The URL without its path.
  const std::string& root() const { return url_.root; }

  // Asks the hub for the revision's commit and files, or the cache if the hub may not be used.
  Snapshot List() const;
  SourcePtr Open(const std::string& commit, const std::string& path, const HubFile& file) const;

 private:
  Snapshot ListCache() const;
  HttpResponse Ask(const std::string& url) const;
  HttpRequest RequestFor(const std::string& url) const;
  RemoteFile Describe(const std::string& commit, const std::string& path, bool is_large) const;

  HubUrl url_;
  std::string endpoint_;  // Without a last slash.
  std::string token_;
  std::filesystem::path cache_;  // This repository's folder.
};

}  // namespace tensorhaul::io
