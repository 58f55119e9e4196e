#include "formats/dcp/items.h"

#include "base/fail.h"
#include "formats/safetensors/header.h"
#include "formats/torch/tensors.h"

namespace tensorhaul::formats::dcp {
namespace {

// What an item may hold besides its chunk: the archive's framing, and a storage's padding.
constexpr int64_t kItemSlack = int64_t{64} << 20;

}  // namespace

io::Extent ItemReader::Open(const Item& item, int64_t limit) const {
  if (!item.is_zstd) return item.bytes;
  return io::Extent::Whole(inflater_->Inflate(item.bytes, zip::Compression::kZstd, limit));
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
      Open(item, (2 * ElementCount(box.shape) * ElementSize(dtype)) + kItemSlack);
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
  held.chunks.at(0).box = box;
  return std::move(held.chunks[0]);
}

}  // namespace tensorhaul::formats::dcp
