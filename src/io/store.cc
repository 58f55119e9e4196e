#include "io/store.h"

#include <array>
#include <filesystem>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "io/local/local_store.h"
#include "io/remote/stores.h"

namespace tensorhaul::io {
namespace {

const ScopedMount* latest_mount = nullptr;

using Locator = Location (*)(const std::string& url);
constexpr auto kUrlSchemes =
    std::to_array<std::pair<std::string_view, Locator>>({{"s3://", LocateInBucket},
                                                         {"gs://", LocateInBucket},
                                                         {"hf://", LocateOnHub},
                                                         {"http://", LocateOnWeb},
                                                         {"https://", LocateOnWeb}});

}  // namespace

void Store::RemoveFolder(const std::string& key) const {
  Fail(ErrorKind::kUnsupported, key, "this store cannot remove a folder");
}

bool Store::Contains(const std::string& outer, const std::string& inner) const {
  return (inner + '/').starts_with(outer.ends_with('/') ? outer : outer + '/');
}

std::string Location::extension() const {
  return Lowercase(std::filesystem::path(key_).extension().string());
}

Location Location::parent() const {
  const size_t slash = key_.rfind('/');
  if (slash == std::string::npos) return {*store_, "."};
  const size_t last = key_.find_last_not_of('/', slash);
  return {*store_, last == std::string::npos ? "/" : key_.substr(0, last + 1)};
}

Location Location::operator/(std::string_view relative) const {
  return {*store_,
          fmt::format("{}{}{}", key_, empty() || key_.ends_with('/') ? "" : "/", relative)};
}

Location Location::Inside(std::string_view relative, std::string_view named_by) const {
  CheckStaysInside(relative, named_by);
  return *this / relative;
}

void CheckStaysInside(std::string_view relative, std::string_view named_by) {
  if (relative.empty() || relative.find('\0') != std::string_view::npos ||
      relative.starts_with('/') ||
      fmt::format("/{}/", relative).find("/../") != std::string::npos) {
    Fail(ErrorKind::kCorrupt, named_by, "names the file {}, which is not inside its folder",
         Quoted(relative));
  }
}

Location Locate(std::string path) {
  for (const ScopedMount* mount = latest_mount; mount != nullptr; mount = mount->previous_) {
    if (path.starts_with(mount->prefix_)) return {*mount->store_, std::move(path)};
  }
  for (const auto& [scheme, locate] : kUrlSchemes) {
    if (Lowercase(path.substr(0, scheme.size())) == scheme) return locate(path);
  }
  return {*MakeLocalStore(), std::move(path)};
}

ScopedMount::ScopedMount(std::string prefix, std::shared_ptr<const Store> store)
    : prefix_(std::move(prefix)),
      store_(std::move(store)),
      previous_(std::exchange(latest_mount, this)) {}

ScopedMount::~ScopedMount() { latest_mount = previous_; }

}  // namespace tensorhaul::io
