#include <algorithm>
#include <cerrno>
#include <mutex>

#include "io/names_under.h"
#include "io/remote/hub_repo.h"
#include "io/remote/remote_store.h"
#include "io/remote/stores.h"

namespace tensorhaul::io {
namespace {

class HubStore final : public RemoteStore {
 public:
  explicit HubStore(const std::string& url) : repo_(url) {}

  EntryKind Examine(const std::string& key) const override {
    if (!Contains(repo_.root(), key)) return EntryKind::kAbsent;
    const auto& files = snapshot().files;
    if (files.contains(PathOf(key))) return EntryKind::kFile;
    const auto next = files.lower_bound(PrefixOf(key));
    const bool is_folder = next != files.end() && next->first.starts_with(PrefixOf(key));
    return is_folder ? EntryKind::kFolder : EntryKind::kAbsent;
  }

  std::vector<std::string> List(const std::string& key) const override {
    if (Examine(key) != EntryKind::kFolder) FailSystem(key, "list the folder", ENOENT);
    return NamesUnder(snapshot().files, PrefixOf(key));
  }

  SourcePtr Open(const std::string& key) const override {
    if (Examine(key) != EntryKind::kFile) FailSystem(key, "open", ENOENT);
    return repo_.Open(snapshot().commit, PathOf(key), snapshot().files.at(PathOf(key)));
  }

 private:
  std::string PathOf(const std::string& key) const {
    return key.substr(std::min(key.size(), repo_.root().size() + 1));
  }

  std::string PrefixOf(const std::string& key) const {
    const std::string path = PathOf(key);
    return path.empty() || path.ends_with('/') ? path : path + '/';
  }

  const HubRepo::Snapshot& snapshot() const {
    const std::scoped_lock lock(mutex_);
    if (!snapshot_) snapshot_ = repo_.List();
    return *snapshot_;
  }

  HubRepo repo_;
  mutable std::mutex mutex_;
  mutable std::optional<HubRepo::Snapshot> snapshot_;
};

}  // namespace

Location LocateOnHub(const std::string& url) {
  return {*std::make_shared<const HubStore>(url), url};
}

}  // namespace tensorhaul::io
