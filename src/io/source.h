#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "io/local/mapped_range.h"

namespace tensorhaul::io {

// Bytes that can be read at any offset, by any number of threads at once.
class Source {
 public:
  virtual ~Source() = default;

  // What messages call it: usually the path as the user gave it.
  virtual const std::string& name() const = 0;
  virtual int64_t size() const = 0;

  // Fills all of `out` from `offset`, or throws and leaves `out` unspecified.
  virtual void ReadAt(int64_t offset, std::span<std::byte> out) const = 0;

  // The bytes themselves if they lie in memory, else null.
  virtual const std::byte* memory() const { return nullptr; }

  // A range in place, if that is faster than ReadAt; else null.
  virtual std::unique_ptr<MappedRange> Map(int64_t /*offset*/, int64_t /*length*/) const {
    return nullptr;
  }

  // Throws if the bytes may have changed since the source was opened.
  virtual void CheckUnchanged() const {}

  // Reads the byte at `offset`, and tells whether that had to wait for a disk or a network.
  virtual bool IsCold(int64_t /*offset*/) const { return false; }
  // Starts to bring a range into memory. Only a hint: ReadAt reports what is wrong. With
  // `generous`, a few megabytes around it may be fetched too, which is faster.
  virtual void Prefetch(int64_t /*offset*/, int64_t /*length*/, bool /*generous*/) const {}

  // Checks the range before it allocates.
  std::string ReadString(int64_t offset, int64_t length) const;

 protected:
  // Throws kTruncated unless the range lies within size().
  void CheckRange(int64_t offset, int64_t length) const;
};

using SourcePtr = std::shared_ptr<const Source>;

// Opens a regular file. Any number may be open: past a share of the process's descriptor limit,
// a file is reopened for each read, and it is an error if it has been replaced meanwhile.
SourcePtr OpenFile(const std::filesystem::path& path);

// `bytes` must stay valid as long as the source, which `owner` may see to.
SourcePtr WrapMemory(std::span<const std::byte> bytes, std::string name,
                     std::shared_ptr<const void> owner = {});

// A whole file that is expected to be small; a larger one than `limit` is an error.
std::string ReadSmallFile(const std::filesystem::path& path, int64_t limit);

inline std::span<const std::byte> AsBytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace tensorhaul::io
