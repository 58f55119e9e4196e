#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "tensorhaul/export.h"

namespace tensorhaul {

enum class ErrorKind {
  kInvalidArgument,  // The request makes no sense: a wrong shape, a bad pattern.
  kNotFound,         // A file or folder is missing.
  kNoSuchTensor,     // The checkpoint has no tensor of that name.
  kExists,           // The output would replace something that it may not.
  kAmbiguous,        // A folder holds several checkpoints.
  kTruncated,        // A file ends too early.
  kCorrupt,          // A file contradicts its format, its checksum or another file.
  kUnsupported,      // The input is valid, but we do not read or write its kind.
  kIo,               // The operating system refused; see system_error().
  kCancelled,        // The progress callback asked to stop.
};

// What every failure throws, std::bad_alloc apart. what() is "path: message".
class TENSORHAUL_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, std::string_view path, std::string_view message, int system_error = 0);

  ErrorKind kind() const noexcept { return kind_; }
  // The errno behind the failure, or 0.
  int system_error() const noexcept { return system_error_; }

 private:
  ErrorKind kind_;
  int system_error_;
};

// `text` with control characters and invalid UTF-8 escaped, so that it is safe to print.
TENSORHAUL_API std::string Printable(std::string_view text);

}  // namespace tensorhaul
