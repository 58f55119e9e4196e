#pragma once

#include <functional>
#include <memory>

#include "io/output.h"
#include "io/remote/s3/part_sender.h"
#include "io/remote/s3/upload.h"

namespace tensorhaul::io {

// What a file needs of its output, which must outlive it.
struct UploadOwner {
  const Bucket& bucket;
  PartSender& sender;
  std::string output;
  // Whether a file of this size is to wait in memory.
  std::function<bool(int64_t size)> holds;
  // Hears of an upload once it has an ID, and once it is finished.
  std::function<void(const Upload&)> announce;
};

// A file that is cut on a fixed grid, and sends each part as soon as that is full. `upload` must
// outlive the sender's threads.
std::unique_ptr<OutputFile> MakeStreamedFile(const UploadOwner& owner, Upload& upload);

}  // namespace tensorhaul::io
