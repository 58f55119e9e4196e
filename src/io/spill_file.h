#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "io/source.h"

namespace tensorhaul::io {

class Descriptor;

// An unnamed file in the temporary folder, for decompressed records that do not fit in memory. It
// is made on first use. One thread at a time may use it, but any may read its sources.
class SpillFile {
 public:
  // Where the next record starts. Call it before each record.
  int64_t Mark();
  // Messages call the record `name`.
  void Append(std::string_view bytes, const std::string& name);
  // All that was appended since the mark.
  SourcePtr Since(int64_t mark, std::string name) const;

 private:
  std::shared_ptr<const Descriptor> file_;
  int64_t size_ = 0;
  pid_t owner_ = 0;
};

}  // namespace tensorhaul::io
