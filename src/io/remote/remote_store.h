#pragma once

#include "base/fail.h"
#include "io/remote/http/call.h"
#include "io/store.h"

namespace tensorhaul::io {

// A folder holds this file while its files may belong to two outputs.
inline constexpr std::string_view kReplacingMark = ".tensorhaul-replacing";

// A store behind a network, which can only be read unless it says otherwise.
class RemoteStore : public Store {
 public:
  bool is_remote() const final { return true; }

  // What the store remembers is that one version.
  void ReadOneVersion(const std::string& /*folder*/,
                      const std::function<void(const Store&)>& read) const override {
    read(*this);
  }

  // Every write starts here.
  void Recover(const std::string& key, Output::Kind /*kind*/) const override { FailReadOnly(key); }
  std::unique_ptr<Output> Begin(const std::string& key, Output::Kind /*kind*/) const override {
    FailReadOnly(key);
  }
  std::unique_ptr<Output> Join(const std::string& key, Output::Kind /*kind*/,
                               const std::string& /*token*/) const override {
    FailReadOnly(key);
  }

 protected:
  [[noreturn]] static void FailMarked(const std::string& folder) {
    Fail(ErrorKind::kCorrupt, folder,
         "has the mark {}: it is being written, or its writer failed just then, so its files may "
         "not belong together; try again, or write it anew",
         Quoted(kReplacingMark));
  }

 private:
  [[noreturn]] static void FailReadOnly(const std::string& key) {
    Fail(ErrorKind::kUnsupported, key,
         "this URL can only be read; write to a local path, or to s3:// or gs://");
  }

  ConnectionUser connections_;
};

}  // namespace tensorhaul::io
