#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "io/local/syscalls.h"

namespace tensorhaul::io {

// A new file, written at offsets by any number of threads at once.
class OutputFile {
 public:
  // Creates `path`, which must not exist. Messages call it `shown_name`.
  OutputFile(const std::filesystem::path& path, std::string shown_name);

  // Sets the blocks aside where the file system can, so that a full disk shows early.
  void Reserve(int64_t size) const;

  // Writes all of `bytes`. Large writes start their way to the disk at once.
  void WriteAt(int64_t offset, std::span<const std::byte> bytes) const;

  // Syncs and closes. Without it the contents may not survive a crash.
  void Finish();

 private:
  std::string name_;
  Descriptor file_;
};

}  // namespace tensorhaul::io
