#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

// Parses the hub's URLs and listings.
namespace tensorhaul::io {

// hf://[datasets/]owner/name[@revision][/path]
struct HubUrl {
  std::string root{};  // The URL without its path.
  std::string kind = "models";
  std::string owner{};
  std::string name{};
  std::string revision = "main";

  // `url` has "://". No part that this gives can lead out of a folder of the cache.
  static HubUrl Parse(const std::string& url);
};

struct HubFile {
  int64_t size = 0;
  bool is_large = false;  // It may lie on another server.
};

// Adds the files on one page of a repository's tree, by their paths. Errors name `name`.
void AddHubFiles(std::string_view page, std::string_view name,
                 std::map<std::string, HubFile>& files);

}  // namespace tensorhaul::io
