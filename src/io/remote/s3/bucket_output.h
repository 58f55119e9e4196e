#pragma once

#include <memory>
#include <string>

#include "io/remote/s3/bucket_store.h"

namespace tensorhaul::io {

// As Store::Begin and Store::Join. Processes that share an output tell its owner of their uploads
// by small objects under a hidden prefix.
std::unique_ptr<Output> BeginBucketOutput(std::shared_ptr<const BucketStore> store,
                                          const std::string& key, Output::Kind kind);
std::unique_ptr<Output> JoinBucketOutput(std::shared_ptr<const BucketStore> store,
                                         const std::string& key, Output::Kind kind,
                                         const std::string& token);

}  // namespace tensorhaul::io
