#pragma once

#include <string>
#include <vector>

#include "io/remote/s3/bucket_store.h"

namespace tensorhaul::io {

// Lets one writer at a time publish a folder. It needs no conditional writes: each writer puts an
// object of its own, and gives up if a listing then shows another's. Readers ignore these objects.
class FolderLock {
 public:
  FolderLock(const BucketStore& store, std::string prefix, const std::string& output);

  // Returns once no other writer has the lock. One that keeps it for as long as a server may be
  // silent is taken to have been killed, and loses it.
  void AwaitOthers() const;
  // False if another writer wants it too.
  bool Take();
  bool is_taken() const { return is_taken_; }
  // Asks the server.
  bool IsStillHeld() const;
  bool IsFree() const { return Others().empty(); }
  void Release();

 private:
  // Lists the folder anew.
  std::vector<std::string> Others() const;

  const BucketStore& store_;
  std::string prefix_;
  std::string path_;
  bool is_taken_ = false;
};

}  // namespace tensorhaul::io
