#include "formats/dcp/items.h"

#include <algorithm>

#include "base/fail.h"
#include "formats/safetensors/header.h"
#include "formats/torch/tensors.h"
#include "io/buffered_source.h"

namespace tensorhaul::formats::dcp {
namespace {

// What an item may hold besides its chunk: the archive's framing, and a storage's padding.
constexpr int64_t kItemSlack = int64_t{64} << 20;
// torch writes about a kilobyte before a chunk's elements, and as much after them.
constexpr int64_t kHeaderBytes = 1536;
constexpr size_t kMostHeads = 256;

}  // namespace

io::Extent ItemReader::Open(const Item& item, int64_t limit) const {
  if (!item.is_zstd) return item.bytes;
  return io::Extent::Whole(inflater_->Inflate(item.bytes, zip::Compression::kZstd, limit));
}

// Items are mostly located in file order, so one read gives an item's end and the next one's start.
io::Extent ItemReader::WithHeaders(const io::Extent& item) {
  const io::Source& file = *item.source;
  const int64_t end = item.offset + item.size;
  const auto read = [&](int64_t from, int64_t to) {
    return io::Buffered{from, file.ReadString(from, std::min(to, file.size()) - from)};
  };
  const bool is_small = item.size <= 2 * kHeaderBytes;
  io::Buffered tail = read(is_small ? item.offset : end - kHeaderBytes, end + kHeaderBytes);
  io::Buffered head{item.offset};
  {
    const std::scoped_lock lock(mutex_);
    if (auto known = heads_.extract({&file, item.offset})) head.bytes = std::move(known.mapped());
    if (heads_.size() >= kMostHeads) heads_.clear();
    heads_[{&file, end}] = tail.bytes.substr(end - tail.offset);
  }
  if (!is_small && head.bytes.empty()) head = read(item.offset, item.offset + kHeaderBytes);
  return {io::WithBuffers(item.source, {std::move(head), std::move(tail)}), item.offset, item.size};
}

// In safetensors mode, all tensors of a file give the start of one safetensors image as theirs.
StoredTensor ItemReader::FromImage(const Item& item, const std::string& name, const Dims& origin) {
  const std::scoped_lock lock(mutex_);
  const std::string& path = item.bytes.source->name();
  const std::pair key(item.bytes.source.get(), item.bytes.offset);
  if (!images_.contains(key)) {
    const auto header = safetensors::ReadHeader(item.bytes.source, item.bytes.offset, false);
    Image image{{}, ReadOrigins(header.metadata, path)};
    for (const StoredTensor& tensor : header.tensors) image.tensors[tensor.name] = tensor;
    images_[key] = std::move(image);
  }
  const Image& image = images_[key];
  const auto found = image.tensors.find(name);
  if (found == image.tensors.end()) {
    Fail(ErrorKind::kCorrupt, path, "does not hold tensor {}", Quoted(name));
  }
  if (const auto held = image.origins.find(name);
      held != image.origins.end() && held->second != origin) {
    Fail(ErrorKind::kCorrupt, path,
         "holds the chunk of tensor {} at {}, and not the one at {}; in safetensors mode, torch "
         "saves only one of a rank's chunks",
         Quoted(name), FormatDims(held->second), FormatDims(origin));
  }
  return found->second;
}

Chunk ItemReader::Locate(const Item& item, const std::string& name, DType dtype, const Box& box) {
  const std::string& path = item.bytes.source->name();
  const io::Extent bytes =
      item.is_zstd ? Open(item, (2 * ElementCount(box.shape) * ElementSize(dtype)) + kItemSlack)
                   : WithHeaders(item.bytes);
  StoredTensor held;
  // A safetensors header's length would have zeros in its upper half.
  if (bytes.source->ReadString(bytes.offset, 8).ends_with(std::string(4, '\0')) &&
      bytes.source->ReadString(bytes.offset, 4) != zip::kLocalMagic && !item.is_zstd) {
    held = FromImage(item, name, box.origin);
  } else {
    torch::Container container(bytes, inflater_);
    auto saved = torch::FindTensor(container, container.document().root());
    if (!saved || saved->is_shard) {
      Fail(ErrorKind::kUnsupported, path, "a chunk of tensor {} is no plain tensor", Quoted(name));
    }
    held = std::move(saved->stored);
  }
  if (!held.unreadable.empty()) {
    Fail(ErrorKind::kUnsupported, path, "tensor {} cannot be read: {}", Quoted(name),
         held.unreadable);
  }
  if (held.dtype != dtype || held.shape != box.shape) {
    Fail(ErrorKind::kCorrupt, path, "a chunk of tensor {} is {} {}, but the metadata says {} {}",
         Quoted(name), DTypeName(held.dtype), FormatDims(held.shape), DTypeName(dtype),
         FormatDims(box.shape));
  }
  Chunk& chunk = held.chunks.at(0);
  chunk.box = box;
  if (!item.is_zstd && chunk.source == bytes.source) chunk.source = item.bytes.source;
  return std::move(chunk);
}

}  // namespace tensorhaul::formats::dcp
