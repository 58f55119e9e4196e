#include "formats/containers/zip/writer.h"

#include <algorithm>
#include <initializer_list>

#include "base/crc.h"
#include "base/little_endian.h"
#include "formats/containers/zip/reader.h"

namespace tensorhaul::formats::zip {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kLocalCrcAt = 14;
constexpr int64_t kCentralCrcAt = 16;
constexpr int64_t kVersion = 45;       // The one that brought zip64.
constexpr int64_t kUtf8Names = 0x800;  // A flag.
constexpr int64_t kFirstDate = 0x21;   // 1 January 1980: files are reproducible.

// Appends each {value, width}.
void Put(std::string& out, std::initializer_list<std::pair<int64_t, int>> fields) {
  for (const auto& [value, width] : fields) AppendLittle(out, value, width);
}

// The zip64 field for those of `values` that need one.
std::string Zip64Field(std::initializer_list<int64_t> values) {
  std::string data;
  for (const int64_t value : values) {
    if (value >= kSaturated) AppendLittle(data, value, 8);
  }
  std::string field;
  if (!data.empty()) Put(field, {{1, 2}, {std::ssize(data), 2}});
  return field + data;
}

// The fields that a record's two headers share.
void PutDescription(std::string& out, const NewRecord& record, int64_t size, uint32_t crc,
                    const std::string& extra) {
  const int64_t short_size = std::min(size, kSaturated);
  Put(out, {{kVersion, 2}, {kUtf8Names, 2}, {0, 4}, {kFirstDate, 2}, {crc, 4}});
  Put(out,
      {{short_size, 4}, {short_size, 4}, {std::ssize(record.name), 2}, {std::ssize(extra), 2}});
}

std::string LocalHeader(const NewRecord& record, int64_t size, uint32_t crc, int64_t at) {
  std::string extra = Zip64Field({size, size});
  const int64_t padding =
      -(at + 34 + std::ssize(record.name) + std::ssize(extra)) & (kAlignment - 1);
  extra += "FB";
  AppendLittle(extra, padding, 2);
  extra.append(padding, 'Z');
  std::string header(kLocalMagic);
  PutDescription(header, record, size, crc, extra);
  return header + record.name + extra;
}

std::string CentralHeader(const NewRecord& record, int64_t size, uint32_t crc, int64_t at) {
  const std::string extra = Zip64Field({size, size, at});
  std::string header(kCentralMagic);
  AppendLittle(header, kVersion, 2);
  PutDescription(header, record, size, crc, extra);
  Put(header, {{0, 6}, {0, 4}, {std::min(at, kSaturated), 4}});
  return header + record.name + extra;
}

std::string EndRecords(int64_t count, int64_t directory_size, int64_t at) {
  std::string out(kEnd64Magic);
  Put(out, {{44, 8}, {kVersion, 2}, {kVersion, 2}, {0, 8}, {count, 8}, {count, 8}});
  Put(out, {{directory_size, 8}, {at, 8}});
  out += kLocatorMagic;
  Put(out, {{0, 4}, {at + directory_size, 8}, {1, 4}});
  out += kEndMagic;
  const int64_t short_count = std::min<int64_t>(count, 0xFFFF);
  Put(out, {{0, 4}, {short_count, 2}, {short_count, 2}, {std::min(directory_size, kSaturated), 4}});
  Put(out, {{std::min(at, kSaturated), 4}, {0, 2}});
  return out;
}

// Adds the framing of an archive that starts at `start`, and returns where it ends. `place` is
// told of each tensor's slot, and returns its checksum. `crc_offsets` gets the places of that.
int64_t Frame(const std::vector<NewRecord>& records, int64_t start, std::vector<Framing>& framing,
              const std::function<uint32_t(const FileLayout::Slot&)>& place,
              std::vector<std::array<int64_t, 2>>& crc_offsets) {
  int64_t at = 0;
  const auto emit = [&](const std::string& bytes) {
    if (framing.empty() || framing.back().offset + std::ssize(framing.back().bytes) != start + at) {
      framing.push_back({start + at, {}});
    }
    framing.back().bytes += bytes;
    at += std::ssize(bytes);
  };
  std::string directory;
  const size_t first_slot = crc_offsets.size();
  for (const NewRecord& record : records) {
    const int64_t size = record.tensor_bytes + std::ssize(record.text);
    const int64_t contents = start + at + std::ssize(LocalHeader(record, size, 0, at));
    const uint32_t crc = record.tensor != NewRecord::kNoTensor ? place({record.tensor, contents})
                                                               : Crc32(io::AsBytes(record.text));
    if (record.tensor != NewRecord::kNoTensor) {
      crc_offsets.push_back({start + at + kLocalCrcAt, std::ssize(directory) + kCentralCrcAt});
    }
    directory += CentralHeader(record, size, crc, at);
    emit(LocalHeader(record, size, crc, at) + record.text);
    at += record.tensor_bytes;
  }
  for (auto& [local, central] : std::span(crc_offsets).subspan(first_slot)) central += start + at;
  emit(directory + EndRecords(std::ssize(records), std::ssize(directory), at));
  return start + at;
}

}  // namespace

void FileWriter::AddArchive(std::vector<NewRecord> records) {
  std::vector<Framing> unused;
  file_.size = Frame(
      records, file_.size, unused,
      [&](const FileLayout::Slot& slot) {
        file_.slots.push_back(slot);
        return 0U;
      },
      file_.crc_offsets);
  archives_.push_back(std::move(records));
}

FileLayout FileWriter::Finish(std::string name) {
  file_.name = std::move(name);
  file_.needs_crcs = true;
  file_.framing = [archives = std::move(archives_)](std::span<const uint32_t> crcs) {
    std::vector<Framing> framing;
    int64_t at = 0;
    size_t slot = 0;
    std::vector<std::array<int64_t, 2>> known;
    for (const auto& records : archives) {
      at =
          Frame(records, at, framing, [&](const FileLayout::Slot&) { return crcs[slot++]; }, known);
    }
    return framing;
  };
  return std::move(file_);
}

}  // namespace tensorhaul::formats::zip
