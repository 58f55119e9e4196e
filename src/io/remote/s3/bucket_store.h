#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "io/remote/remote_store.h"
#include "io/remote/s3/bucket.h"

namespace tensorhaul::io {

// Names that start so are a writer's own, and are not listed.
inline constexpr std::string_view kWorkPrefix = ".tensorhaul-";

class BucketStore final : public RemoteStore {
 public:
  explicit BucketStore(const std::string& url) : bucket_(std::make_shared<Bucket>(url)) {}

  EntryKind Examine(const std::string& key) const override;
  std::vector<std::string> List(const std::string& key) const override;
  SourcePtr Open(const std::string& key) const override;
  bool IsHalfWritten(const std::string& folder) const override;
  void ReadOneVersion(const std::string& folder,
                      const std::function<void(const Store&)>& read) const override;
  void Recover(const std::string& /*key*/, Output::Kind /*kind*/) const override {}
  std::unique_ptr<Output> Begin(const std::string& key, Output::Kind kind) const override;
  std::unique_ptr<Output> Join(const std::string& key, Output::Kind kind,
                               const std::string& token) const override;
  void RemoveFolder(const std::string& key) const override;

  const std::shared_ptr<const Bucket>& bucket() const { return bucket_; }
  // A key without the bucket; and that as a folder's prefix.
  std::string PathOf(const std::string& key) const;
  std::string PrefixOf(const std::string& key) const;
  // As it was first seen, with the writers' own files.
  std::shared_ptr<const Listing> ListingAt(const std::string& prefix) const;
  // What is asked for from now on is looked up anew.
  void Forget() const;

 private:
  struct Found {
    EntryKind kind = EntryKind::kAbsent;
    SourcePtr source{};
    std::optional<Error> refusal{};
  };

  Found Find(const std::string& key) const;
  std::optional<Found> FindInListing(const std::string& path) const;
  Found Ask(const std::string& key) const;

  std::shared_ptr<const Bucket> bucket_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const Listing>> listings_;  // By prefix.
  mutable std::map<std::string, Found> found_;                              // By key.
};

}  // namespace tensorhaul::io
