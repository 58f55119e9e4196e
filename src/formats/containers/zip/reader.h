#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "catalog/catalog.h"
#include "formats/containers/zip/inflate.h"

namespace tensorhaul::formats::zip {

inline constexpr std::string_view kLocalMagic = "PK\x03\x04";
inline constexpr std::string_view kCentralMagic = "PK\x01\x02";
inline constexpr std::string_view kEndMagic = "PK\x05\x06";
inline constexpr std::string_view kEnd64Magic = "PK\x06\x06";
inline constexpr std::string_view kLocatorMagic = "PK\x06\x07";
// A 32-bit field with this value has its real one in a zip64 field.
inline constexpr int64_t kSaturated = 0xFFFFFFFF;

// A record's uncompressed bytes.
struct Contents {
  io::Extent bytes{};
  // Null if the writer left the checksum out.
  std::shared_ptr<ChecksummedRange> record{};
};

// The directory of a zip or zip64 archive, which may be just a part of a file.
class Archive {
 public:
  Archive(io::Extent bytes, std::shared_ptr<Inflater> inflater);

  // The name of the first record that is no folder.
  const std::string& first_name() const { return first_name_; }
  bool Has(const std::string& name) const { return entries_.contains(name); }

  // Reads the record's header, and none of its contents.
  Contents Locate(const std::string& name) const;
  // Reads a record of at most `limit` bytes, and checks its checksum. A compressed one may not
  // grow beyond kMaxPickleRatio times its size and 4 MiB more.
  std::string Read(const std::string& name, int64_t limit) const;

 private:
  struct Entry {
    int64_t flags;
    int64_t method;
    uint32_t crc32;
    int64_t stored_size;
    int64_t size;
    int64_t header_offset;
  };

  [[noreturn]] void FailDamaged(std::string_view why) const;
  io::Extent FindDirectory(int64_t& count) const;
  void PreloadHeaders() const;
  void ReadEntry(std::string_view& directory);

  io::Extent bytes_;
  std::shared_ptr<Inflater> inflater_;
  std::unordered_map<std::string, Entry> entries_;
  std::string first_name_;
};

}  // namespace tensorhaul::formats::zip
