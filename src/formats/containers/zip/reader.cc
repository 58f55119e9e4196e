#include "formats/containers/zip/reader.h"

#include <algorithm>

#include "base/crc.h"
#include "base/fail.h"
#include "base/little_endian.h"

namespace tensorhaul::formats::zip {
namespace {

constexpr int64_t kEndSize = 22;
constexpr int64_t kLocatorSize = 20;
constexpr int64_t kEnd64Size = 56;
constexpr size_t kCentralSize = 46;
constexpr int64_t kLocalSize = 30;
constexpr int64_t kMaxDirectoryBytes = int64_t{1} << 30;
// A storage for each tensor, and the archive's own few.
constexpr int64_t kMaxRecords = kMaxTensors + 100;
constexpr int64_t kInflateSlack = int64_t{4} << 20;
// Deflate cannot shrink anything by more than this.
constexpr int64_t kMaxDeflateRatio = 1032;

// Negative if the field is 2^63 or more, which every range check then refuses.
int64_t Field(std::string_view bytes, size_t at, size_t width) {
  return static_cast<int64_t>(ReadLittle(bytes.substr(at, width)));
}

}  // namespace

Archive::Archive(io::Extent bytes, std::shared_ptr<Inflater> inflater)
    : bytes_(std::move(bytes)), inflater_(std::move(inflater)) {
  int64_t count = 0;
  const io::Extent extent = FindDirectory(count);
  if (extent.size > kMaxDirectoryBytes) {
    Fail(ErrorKind::kUnsupported, bytes_.source->name(),
         "the zip directory has {} bytes; the limit is {}", extent.size, kMaxDirectoryBytes);
  }
  if (count < 0 || count > kMaxRecords) {
    Fail(ErrorKind::kUnsupported, bytes_.source->name(),
         "the zip archive has {} records; the limit is {}", static_cast<uint64_t>(count),
         kMaxRecords);
  }
  const std::string directory = extent.Read();
  std::string_view rest = directory;
  for (int64_t i = 0; i < count; ++i) ReadEntry(rest);
  if (!rest.empty()) FailDamaged("its directory holds more than it counts");
  if (bytes_.source->costs().is_remote) PreloadHeaders();
}

void Archive::PreloadHeaders() const {
  // It takes in the padding, and the contents of the tiny records.
  constexpr int64_t kAfterName = 192;
  std::vector<io::Range> headers;
  for (const auto& [name, entry] : entries_) {
    const int64_t left = entry.header_offset < 0 ? 0 : bytes_.size - entry.header_offset;
    if (left <= 0) continue;
    headers.push_back({bytes_.source.get(), bytes_.offset + entry.header_offset,
                       std::min(left, kLocalSize + std::ssize(name) + kAfterName)});
  }
  bytes_.source->Preload(headers);
}

void Archive::FailDamaged(std::string_view why) const {
  Fail(ErrorKind::kCorrupt, bytes_.source->name(), "the zip archive{} is damaged: {}",
       bytes_.offset > 0 ? fmt::format(" at byte {}", bytes_.offset) : "", why);
}

io::Extent Archive::FindDirectory(int64_t& count) const {
  // The end record comes last, unless a comment follows it.
  for (const int64_t comment : {0, 0xFFFF}) {
    const int64_t length = std::min(bytes_.size, kEnd64Size + kLocatorSize + kEndSize + comment);
    if (length < kEndSize) break;
    const std::string tail = bytes_.Part(bytes_.size - length, length).Read();
    const size_t end = tail.rfind(kEndMagic, length - kEndSize);
    if (end == std::string::npos || (comment == 0 && end + kEndSize != tail.size())) continue;
    if (end < kLocatorSize || tail.substr(end - kLocatorSize, 4) != kLocatorMagic) {
      count = Field(tail, end + 10, 2);
      return bytes_.Part(Field(tail, end + 16, 4), Field(tail, end + 12, 4));
    }
    const std::string end64 = bytes_.Part(Field(tail, end - 12, 8), kEnd64Size).Read();
    if (!end64.starts_with(kEnd64Magic)) FailDamaged("its zip64 end record is missing");
    count = Field(end64, 32, 8);
    return bytes_.Part(Field(end64, 48, 8), Field(end64, 40, 8));
  }
  Fail(ErrorKind::kTruncated, bytes_.source->name(),
       "truncated: the zip archive at byte {} does not end with its directory", bytes_.offset);
}

void Archive::ReadEntry(std::string_view& directory) {
  if (directory.size() < kCentralSize || !directory.starts_with(kCentralMagic)) {
    FailDamaged("an entry of its directory is missing");
  }
  const size_t name_size = Field(directory, 28, 2);
  const size_t extra_size = Field(directory, 30, 2);
  const size_t size = kCentralSize + name_size + extra_size + Field(directory, 32, 2);
  if (size > directory.size()) FailDamaged("an entry overruns its directory");
  Entry entry{.flags = Field(directory, 8, 2),
              .method = Field(directory, 10, 2),
              .crc32 = static_cast<uint32_t>(Field(directory, 16, 4)),
              .stored_size = Field(directory, 20, 4),
              .size = Field(directory, 24, 4),
              .header_offset = Field(directory, 42, 4)};
  std::string_view extra = directory.substr(kCentralSize + name_size, extra_size);
  while (extra.size() >= 4) {
    std::string_view data = extra.substr(4, Field(extra, 2, 2));
    const bool zip64 = Field(extra, 0, 2) == 1;
    extra.remove_prefix(4 + data.size());
    for (int64_t* field : {&entry.size, &entry.stored_size, &entry.header_offset}) {
      if (!zip64 || *field != kSaturated) continue;
      if (data.size() < 8) FailDamaged("a zip64 field is too short");
      *field = Field(data, 0, 8);
      data.remove_prefix(8);
    }
  }
  const std::string name(directory.substr(kCentralSize, name_size));
  if (first_name_.empty() && !name.ends_with('/')) first_name_ = name;
  if (!entries_.emplace(name, entry).second) FailDamaged("it has two records " + Quoted(name));
  directory.remove_prefix(size);
}

Contents Archive::Locate(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) FailDamaged("it has no record " + Quoted(name));
  const Entry& entry = found->second;
  if ((entry.flags & 1) != 0 || (entry.method != 0 && entry.method != 8)) {
    Fail(ErrorKind::kUnsupported, bytes_.source->name(),
         "record {} is encrypted, or compressed by another method than deflate", Quoted(name));
  }
  // Only the local header knows how much padding comes before the contents.
  const std::string header = bytes_.Part(entry.header_offset, kLocalSize + std::ssize(name)).Read();
  if (!header.starts_with(kLocalMagic) || Field(header, 26, 2) != std::ssize(name) ||
      !header.ends_with(name)) {
    FailDamaged(fmt::format("record {} is not where the directory says", Quoted(name)));
  }
  io::Extent bytes = bytes_.Part(entry.header_offset + std::ssize(header) + Field(header, 28, 2),
                                 entry.stored_size);
  if (entry.method == 0 ? entry.size != bytes.size
                        : entry.size < 0 || entry.size / kMaxDeflateRatio > bytes.size) {
    FailDamaged(fmt::format("the two sizes of record {} disagree", Quoted(name)));
  }
  if (entry.method != 0) {
    bytes = io::Extent::Whole(inflater_->InflateLater(bytes, Compression::kDeflate, entry.size));
  }
  if (entry.crc32 == 0) return {bytes};
  return {bytes, std::make_shared<ChecksummedRange>(
                     ChecksummedRange{bytes.offset, bytes.size, entry.crc32})};
}

std::string Archive::Read(const std::string& name, int64_t limit) const {
  const Contents contents = Locate(name);
  if (contents.bytes.size > limit) {
    Fail(ErrorKind::kUnsupported, bytes_.source->name(), "record {} has {} bytes; the limit is {}",
         Quoted(name), contents.bytes.size, limit);
  }
  if (const int64_t stored = entries_.at(name).stored_size;
      (contents.bytes.size - kInflateSlack) / kMaxPickleRatio > stored) {
    Fail(ErrorKind::kUnsupported, bytes_.source->name(),
         "record {} inflates from {} to {} bytes, past the limit of {} times its size; if you "
         "trust the file, zip it again without compression",
         Quoted(name), stored, contents.bytes.size, kMaxPickleRatio);
  }
  std::string bytes = contents.bytes.Read();
  if (contents.record != nullptr && Crc32(io::AsBytes(bytes)) != contents.record->crc32) {
    FailDamaged(fmt::format("record {} fails its CRC-32 checksum", Quoted(name)));
  }
  return bytes;
}

}  // namespace tensorhaul::formats::zip
