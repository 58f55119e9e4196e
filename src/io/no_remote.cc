#include "base/fail.h"
#include "io/remote/stores.h"

// This takes the place of io/remote in a build that lacks its libraries.
#ifdef TENSORHAUL_NO_REMOTE
namespace tensorhaul::io {

Location LocateOnWeb(const std::string& url) {
  // The rest of a URL may hold a secret.
  Fail(ErrorKind::kUnsupported, "",
       "this build of tensorhaul cannot use a URL that starts with {}, since it was made without "
       "libcurl, OpenSSL and pugixml; build it with them, or download the files",
       url.substr(0, url.find("://") + 3));
}

Location LocateInBucket(const std::string& url) { return LocateOnWeb(url); }
Location LocateOnHub(const std::string& url) { return LocateOnWeb(url); }

}  // namespace tensorhaul::io
#endif
