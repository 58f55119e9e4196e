#include "io/remote/s3/bucket_store.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/text.h"
#include "io/remote/s3/bucket_output.h"
#include "io/remote/stores.h"

namespace tensorhaul::io {
namespace {

// A key may hold "//" or "..", which must never become a local path.
std::vector<std::string> VisibleNames(const Listing& listing) {
  std::vector<std::string> names(listing.folders.begin(), listing.folders.end());
  for (const auto& [name, version] : listing.files) {
    if (!listing.folders.contains(name)) names.push_back(name);
  }
  std::erase_if(names, [](const std::string& name) {
    return name.empty() || name == "." || name == ".." || name.starts_with(kWorkPrefix) ||
           name.find_first_of(std::string_view("/\0", 2)) != std::string::npos;
  });
  std::ranges::sort(names, NaturalLess);
  return names;
}

bool IsDenied(const HttpResponse& answer) {
  return answer.status == 403 && FieldOf(answer, "Code") == "AccessDenied";
}

}  // namespace

std::string BucketStore::PathOf(const std::string& key) const {
  return key.substr(std::min(key.size(), bucket_->root().size()));
}

std::string BucketStore::PrefixOf(const std::string& key) const {
  const std::string path = PathOf(key);
  return path.empty() || path.ends_with('/') ? path : path + '/';
}

std::shared_ptr<const Listing> BucketStore::ListingAt(const std::string& prefix) const {
  std::unique_lock lock(mutex_);
  if (const auto known = listings_.find(prefix); known != listings_.end()) return known->second;
  lock.unlock();
  auto listing = std::make_shared<const Listing>(bucket_->List(prefix, false));
  lock.lock();
  return listings_.try_emplace(prefix, std::move(listing)).first->second;
}

void BucketStore::Forget() const {
  const std::scoped_lock lock(mutex_);
  listings_.clear();
  found_.clear();
}

std::optional<BucketStore::Found> BucketStore::FindInListing(const std::string& path) const {
  const size_t start = path.rfind('/') + 1;
  const auto known = listings_.find(path.substr(0, start));
  if (known == listings_.end()) return std::nullopt;
  const Listing& listing = *known->second;
  const std::string name = path.substr(start);
  const bool is_folder =
      name.empty() ? !VisibleNames(listing).empty() : listing.folders.contains(name);
  const auto file = name.empty() ? listing.files.end() : listing.files.find(name);
  // Some tools mark a folder with an empty object.
  if (file == listing.files.end() || (is_folder && file->second.size == 0)) {
    return Found{is_folder ? EntryKind::kFolder : EntryKind::kAbsent};
  }
  return Found{EntryKind::kFile, OpenRemote(bucket_->FileAt(path), file->second)};
}

// A key may be a file or a folder, so both are asked for at once.
BucketStore::Found BucketStore::Ask(const std::string& key) const {
  const std::string prefix = PrefixOf(key);
  const RemoteFile file = bucket_->FileAt(PathOf(key));
  std::array calls = {bucket_->CallToList(prefix, false), CallToOpen(file)};
  const bool may_be_file = prefix != PathOf(key);
  Perform(std::span(calls).first(may_be_file ? 2 : 1));
  const HttpResponse& answer = calls[1].response;
  Found found{.source = OpenRemote(file, answer)};
  if (found.source != nullptr) found.kind = EntryKind::kFile;
  if (found.source != nullptr && found.source->size() > 0) return found;
  if (may_be_file && found.source == nullptr) found.refusal = file.explain(answer);
  // Who may not list is denied what is missing, too.
  const bool may_not_list = IsDenied(calls[0].response);
  if (may_be_file && may_not_list && (found.source || IsDenied(answer) || answer.status == 404)) {
    return found;
  }
  auto listing = std::make_shared<const Listing>(
      bucket_->ListFrom(std::move(calls[0].response), prefix, false));
  const bool is_folder =
      !VisibleNames(*listing).empty() || listing->files.contains(std::string(kReplacingMark));
  if (!is_folder && found.refusal && answer.status != 404) throw Error(*found.refusal);
  const std::scoped_lock lock(mutex_);
  listings_.try_emplace(prefix, std::move(listing));
  if (is_folder) return {EntryKind::kFolder};
  // Some servers answer for a prefix that once had keys as for an empty file, but give no ETag.
  const bool is_leftover = answer.status == 200 && answer.header("etag").empty();
  return is_leftover ? Found() : found;
}

BucketStore::Found BucketStore::Find(const std::string& key) const {
  if (!(key + '/').starts_with(bucket_->root())) return {};
  std::unique_lock lock(mutex_);
  if (const auto known = found_.find(key); known != found_.end()) return known->second;
  std::optional<Found> found = FindInListing(PathOf(key));
  if (!found) {
    lock.unlock();
    found = Ask(key);
    lock.lock();
  }
  return found_.try_emplace(key, std::move(*found)).first->second;
}

EntryKind BucketStore::Examine(const std::string& key) const { return Find(key).kind; }

std::vector<std::string> BucketStore::List(const std::string& key) const {
  return VisibleNames(*ListingAt(PrefixOf(key)));
}

SourcePtr BucketStore::Open(const std::string& key) const {
  const Found found = Find(key);
  if (found.refusal) throw Error(*found.refusal);
  if (found.source == nullptr)
    FailSystem(key, "open", found.kind == EntryKind::kFolder ? EISDIR : ENOENT);
  return found.source;
}

bool BucketStore::IsHalfWritten(const std::string& folder) const {
  return Examine(folder) == EntryKind::kFolder &&
         ListingAt(PrefixOf(folder))->files.contains(std::string(kReplacingMark));
}

void BucketStore::ReadOneVersion(const std::string& folder,
                                 const std::function<void(const Store&)>& read) const {
  if (IsHalfWritten(folder)) FailMarked(folder);
  read(*this);
}

std::unique_ptr<Output> BucketStore::Begin(const std::string& key, Output::Kind kind) const {
  return BeginBucketOutput(std::static_pointer_cast<const BucketStore>(shared_from_this()), key,
                           kind);
}

std::unique_ptr<Output> BucketStore::Join(const std::string& key, Output::Kind kind,
                                          const std::string& token) const {
  return JoinBucketOutput(std::static_pointer_cast<const BucketStore>(shared_from_this()), key,
                          kind, token);
}

void BucketStore::RemoveFolder(const std::string& key) const {
  // Without its hidden files, such as ".metadata", what is left passes for no checkpoint.
  std::vector<std::string> hidden;
  std::vector<std::string> others;
  for (const auto& [name, version] : bucket_->List(PrefixOf(key), true).files) {
    (name.starts_with('.') ? hidden : others).push_back(PrefixOf(key) + name);
  }
  bucket_->Remove(hidden);
  bucket_->Remove(others);
  Forget();
}

Location LocateInBucket(const std::string& url) {
  // A place has one key, so that no file hides behind a folder of its name.
  const size_t start = url.find("://") + 3;
  const std::string key = Lowercase(url.substr(0, start)) +
                          url.substr(start, std::max(url.find_last_not_of('/') + 1, start) - start);
  return {*std::make_shared<const BucketStore>(key), key};
}

}  // namespace tensorhaul::io
