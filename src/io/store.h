#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/output.h"
#include "io/source.h"

namespace tensorhaul::io {

enum class EntryKind {
  kAbsent,  // Or it cannot be examined.
  kFile,
  kFolder,
  kBrokenLink,
  kSpecial,  // A pipe, a socket or a device.
};

// Where files are kept. A key is a file's or folder's whole name as messages show it, with slashes
// between its parts. Any number of threads may use a store at once. Shared pointers own stores.
class Store : public std::enable_shared_from_this<Store> {
 public:
  virtual ~Store() = default;

  // Links are followed.
  virtual EntryKind Examine(const std::string& key) const = 0;
  // The names in a folder, in natural order, without the store's own unfinished outputs.
  virtual std::vector<std::string> List(const std::string& key) const = 0;
  virtual SourcePtr Open(const std::string& key) const = 0;

  // Whether each question takes a request. Such a store remembers its answers.
  virtual bool is_remote() const { return false; }
  // A hint that these files will be asked for.
  virtual void Expect(std::span<const std::string> /*keys*/) const {}

  // The key without links or relative parts.
  virtual std::string RealKey(const std::string& key) const { return key; }
  // Whether `inner`, which may be a key of another store, is `outer` or lies in it.
  virtual bool Contains(const std::string& outer, const std::string& inner) const;

  // Calls `read`, and again if the folder may have been replaced meanwhile, so that all that it
  // opens belongs to one output. It must reach the files through the store that it is given. Throws
  // if the folder is half replaced, or keeps changing.
  virtual void ReadOneVersion(const std::string& folder,
                              const std::function<void(const Store&)>& read) const = 0;

  // Whether a writer of ours is replacing the folder's files one by one, or has failed to.
  virtual bool IsHalfWritten(const std::string& /*folder*/) const { return false; }

  // Completes or undoes what killed runs left at `key`. Call it before looking at what is there.
  virtual void Recover(const std::string& /*key*/, Output::Kind /*kind*/) const {}
  // Creates missing parent folders.
  virtual std::unique_ptr<Output> Begin(const std::string& key, Output::Kind kind) const = 0;
  // Joins another process's output, to create some of its files. Publishing and cleaning up are
  // left to that process. Null if this process cannot see that output.
  virtual std::unique_ptr<Output> Join(const std::string& key, Output::Kind kind,
                                       const std::string& token) const = 0;
  // Whether several processes can write to one file of an output at `key`, as far as this one
  // can tell. Clients that cache, as those of NFS do, may lose each other's bytes.
  virtual bool AllowsSharedFiles(const std::string& /*key*/) const { return false; }

  // Removes a folder with its contents. It is whole until it is gone.
  virtual void RemoveFolder(const std::string& key) const;
};

// A key of a store. Nothing but `empty` may be asked of a default one.
class Location {
 public:
  Location() = default;
  Location(const Store& store, std::string key)
      : store_(store.shared_from_this()), key_(std::move(key)) {}

  bool empty() const { return key_.empty(); }
  const Store& store() const { return *store_; }
  const std::string& key() const { return key_; }

  // The last part of the key; empty if that ends in a slash.
  std::string name() const { return key_.substr(key_.rfind('/') + 1); }
  // The name from its last dot on, in lower case; empty if there is none.
  std::string extension() const;
  // The folder that holds it; "." for a key of one part.
  Location parent() const;
  Location operator/(std::string_view relative) const;
  // The same for a name that the file `named_by` gave. Throws if it leads out of this folder.
  Location Inside(std::string_view relative, std::string_view named_by) const;

  EntryKind Examine() const { return store_->Examine(key_); }
  bool IsFile() const { return Examine() == EntryKind::kFile; }
  bool IsFolder() const { return Examine() == EntryKind::kFolder; }
  bool Exists() const { return Examine() != EntryKind::kAbsent; }
  std::vector<std::string> List() const { return store_->List(key_); }
  SourcePtr Open() const { return store_->Open(key_); }

 private:
  std::shared_ptr<const Store> store_;
  std::string key_;
};

// Throws unless `relative`, which the file `named_by` gave, stays within any folder.
void CheckStaysInside(std::string_view relative, std::string_view named_by);

// Finds the store of a path or URL that a user gave.
Location Locate(std::string path);

// While it lives, Locate gives the paths that begin with `prefix` to `store`. It is for tests: no
// other thread may call Locate while it is made or destroyed.
class ScopedMount {
 public:
  ScopedMount(std::string prefix, std::shared_ptr<const Store> store);
  ScopedMount(const ScopedMount&) = delete;
  ScopedMount& operator=(const ScopedMount&) = delete;
  ~ScopedMount();

 private:
  friend Location Locate(std::string path);

  std::string prefix_;
  std::shared_ptr<const Store> store_;
  const ScopedMount* previous_;
};

}  // namespace tensorhaul::io
