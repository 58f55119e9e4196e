#include "formats/safetensors/header.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "base/text.h"
#include "formats/safetensors/dtypes.h"

namespace tensorhaul::formats::safetensors {
namespace {

namespace dom = simdjson::dom;

constexpr int64_t kLengthBytes = 8;

struct Entry {
  std::string_view name;
  DType dtype;
  Dims shape;
  int64_t begin;
  int64_t end;
};

std::optional<Dims> ParseCounts(simdjson::simdjson_result<dom::element> value) {
  dom::array items;
  if (value.get(items) != simdjson::SUCCESS || items.size() > kMaxRank) return std::nullopt;
  Dims counts;
  counts.reserve(items.size());
  for (const dom::element item : items) {
    int64_t count = 0;
    if (item.get(count) != simdjson::SUCCESS || count < 0) return std::nullopt;
    counts.push_back(count);
  }
  return counts;
}

Entry ParseEntry(std::string_view name, dom::element fields, const std::string& path) {
  std::string_view dtype_name;
  auto shape = ParseCounts(fields["shape"]);
  const auto offsets = ParseCounts(fields["data_offsets"]);
  if (fields["dtype"].get(dtype_name) != simdjson::SUCCESS || !shape || !offsets ||
      offsets->size() != 2) {
    Fail(ErrorKind::kCorrupt, path,
         "tensor {} needs a dtype, a shape of at most {} whole numbers and two data_offsets",
         Quoted(name), kMaxRank);
  }
  const auto* known = std::ranges::find(kDTypeNames, dtype_name, &DTypeName::name);
  if (known == kDTypeNames.end()) {
    Fail(ErrorKind::kUnsupported, path, "tensor {} has the unknown dtype {}", Quoted(name),
         Quoted(dtype_name));
  }
  const bool valid = CheckedByteCount(*shape, ElementSize(known->dtype)).has_value();
  const int64_t bits = valid ? ElementCount(*shape) * ElementBits(known->dtype) : 0;
  if (!valid || bits % 8 != 0 || bits / 8 != (*offsets)[1] - (*offsets)[0]) {
    Fail(ErrorKind::kCorrupt, path, "tensor {} is {} of shape {}, which does not fit its bytes {}",
         Quoted(name), dtype_name, FormatDims(*shape), FormatDims(*offsets));
  }
  return {name, known->dtype, std::move(*shape), (*offsets)[0], (*offsets)[1]};
}

std::map<std::string, std::string> ParseMetadata(dom::element value, const std::string& path) {
  std::map<std::string, std::string> metadata;
  if (value.is_null()) return metadata;
  dom::object members;
  if (value.get(members) != simdjson::SUCCESS) {
    Fail(ErrorKind::kCorrupt, path, "the header's {} is not an object", kMetadataKey);
  }
  for (const auto [key, item] : members) {
    std::string_view text;
    if (item.get(text) != simdjson::SUCCESS) {
      Fail(ErrorKind::kCorrupt, path, "metadata entry {} is not a string", Quoted(key));
    }
    metadata[std::string(key)] = text;
  }
  return metadata;
}

std::vector<size_t> OrderByOffset(const std::vector<Entry>& entries) {
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](size_t i) { return std::tuple(entries[i].begin, entries[i].end, i); });
  return order;
}

// The tensors must lie end to end, as the reference reader demands.
void CheckRanges(const std::vector<Entry>& entries, std::span<const size_t> by_offset,
                 int64_t data_start, const io::Source& source, bool ends_source) {
  const int64_t available = source.size() - data_start;
  int64_t end = 0;
  for (const size_t position : by_offset) {
    const Entry* const entry = &entries[position];
    if (entry->begin != end) {
      Fail(ErrorKind::kCorrupt, source.name(), "tensor {} {}", Quoted(entry->name),
           entry->begin < end ? "overlaps another" : "follows bytes that belong to no tensor");
    }
    end = entry->end;
    if (end > available) {
      Fail(ErrorKind::kTruncated, source.name(),
           "truncated: tensor {} ends at byte {}, but the file has {}; download or copy it again",
           Quoted(entry->name), data_start + end, source.size());
    }
  }
  if (ends_source && end != available) {
    Fail(ErrorKind::kCorrupt, source.name(),
         "nothing may follow the last tensor, but the file has {} more",
         Counted(available - end, "byte"));
  }
}

StoredTensor ToStored(Entry entry, const io::SourcePtr& source, int64_t data_start) {
  std::optional<Dims> packed_shape;
  if (entry.dtype == DType::kF4 && entry.shape.back() % 2 == 0) {
    entry.dtype = DType::kF4x2;
    entry.shape.back() /= 2;
  } else if (IsBitPacked(entry.dtype)) {
    packed_shape = std::exchange(entry.shape, {entry.end - entry.begin});
  }
  StoredTensor tensor =
      StoredTensor::Dense(std::string(entry.name), entry.dtype, std::move(entry.shape), source,
                          data_start + entry.begin);
  tensor.packed_shape = std::move(packed_shape);
  return tensor;
}

int64_t ReadHeaderLength(const io::Source& source, int64_t start) {
  uint64_t length = 0;
  source.ReadAt(start, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    Fail(ErrorKind::kCorrupt, source.name(), "the header claims {} bytes; the limit is {}", length,
         kMaxHeaderBytes);
  }
  if (static_cast<int64_t>(length) > source.size() - start - kLengthBytes) {
    Fail(ErrorKind::kTruncated, source.name(),
         "truncated: the header alone takes {} bytes, but the file has {}; download or copy it "
         "again",
         length, source.size());
  }
  return static_cast<int64_t>(length);
}

}  // namespace

Header ReadHeader(const io::SourcePtr& source, int64_t start, bool ends_source) {
  const std::string& path = source->name();
  const int64_t length = ReadHeaderLength(*source, start);
  simdjson::padded_string text(static_cast<size_t>(length));
  if (text.data() == nullptr) throw std::bad_alloc();
  source->ReadAt(start + kLengthBytes, std::as_writable_bytes(std::span(text.data(), text.size())));
  dom::parser parser;
  dom::object root;
  if (const auto error = parser.parse(text).get(root); error != simdjson::SUCCESS) {
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();
    Fail(ErrorKind::kCorrupt, path, "the header is not a valid JSON object: {}",
         simdjson::error_message(error));
  }

  Header header;
  std::vector<Entry> entries;
  entries.reserve(root.size());
  FlatMap<std::string_view, size_t> position(root.size());
  for (const auto [name, fields] : root) {
    if (name == kMetadataKey) {
      header.metadata = ParseMetadata(fields, path);
      header.has_metadata = !fields.is_null();
      continue;
    }
    // Of repeated names the last counts, as in the reference reader.
    const auto [found, is_new] = position.Insert(name, entries.size());
    if (is_new) entries.emplace_back();
    entries[*found] = ParseEntry(name, fields, path);
  }
  const int64_t data_start = start + kLengthBytes + length;
  header.by_offset = OrderByOffset(entries);
  CheckRanges(entries, header.by_offset, data_start, *source, ends_source);
  header.tensors.reserve(entries.size());
  for (Entry& entry : entries)
    header.tensors.push_back(ToStored(std::move(entry), source, data_start));
  return header;
}

bool Sniff(std::string_view head) {
  // The top bytes of any plausible length are zero.
  const size_t first = head.find_first_not_of(" \t\r\n", kLengthBytes);
  return first != std::string_view::npos && head[first] == '{' &&
         head.substr(5, 3) == std::string_view("\0\0\0", 3);
}

Catalog Read(const io::SourcePtr& source) {
  Header header = ReadHeader(source, 0, true);
  Catalog catalog;
  catalog.metadata = std::move(header.metadata);
  catalog.tensors.reserve(header.tensors.size());
  for (StoredTensor& tensor : header.tensors) {
    catalog.tensors.push_back(std::make_shared<const StoredTensor>(std::move(tensor)));
  }
  return catalog;
}

}  // namespace tensorhaul::formats::safetensors
