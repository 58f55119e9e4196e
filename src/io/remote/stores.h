#pragma once

#include <string>

#include "io/store.h"

// Each makes a store for one URL and what lies around it. A store remembers what it has seen, so
// that all that is read through it belongs to one version.
namespace tensorhaul::io {

Location LocateInBucket(const std::string& url);  // s3:// or gs://
Location LocateOnHub(const std::string& url);     // hf://
// The location's key has neither the URL's password nor its query.
Location LocateOnWeb(const std::string& url);  // http:// or https://

}  // namespace tensorhaul::io
