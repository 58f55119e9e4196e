#pragma once

#include <functional>
#include <optional>
#include <string>

#include "io/remote/http/call.h"
#include "io/source.h"

namespace tensorhaul::io {

// How to ask a server for a file.
struct RemoteFile {
  std::string name{};
  // A GET, to which the range is added. It may insist on the ETag, if there is one.
  std::function<Call(const std::string& etag)> get{};
  std::function<Error(const HttpResponse&)> explain{};
};

// Which bytes a file has. What a server does not say is empty.
struct FileVersion {
  int64_t size = 0;
  std::string etag{};
  std::string last_modified{};
};

// A file whose version is known, as from a listing. Each read gives its bytes, or fails.
SourcePtr OpenRemote(RemoteFile file, FileVersion version);

// For a file that is not known yet: this call asks for its first bytes, and the answer opens it.
// The source is null if the server refused.
Call CallToOpen(const RemoteFile& file);
SourcePtr OpenRemote(RemoteFile file, const HttpResponse& answer);

}  // namespace tensorhaul::io
