#include "formats/dcp/items.h"

#include <algorithm>
#include <array>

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

// An item's first and last bytes, which hold all that is not its elements.
std::array<io::Range, 2> HeadersOf(const io::Extent& item) {
  const int64_t size = std::min(kHeaderBytes, item.size);
  const int64_t first = item.size <= 2 * kHeaderBytes ? item.size : size;
  return {{{item.source.get(), item.offset, first},
           {item.source.get(), item.offset + item.size - size, size}}};
}

io::Extent WithHeaders(const io::Extent& item, io::Batch& batch) {
  std::vector<io::Buffered> buffers;
  for (const auto& [source, offset, size] : HeadersOf(item)) {
    std::string bytes(size, '\0');
    batch.Read(*source, offset, std::as_writable_bytes(std::span(bytes)));
    buffers.push_back({offset, std::move(bytes)});
  }
  return {io::WithBuffers(item.source, std::move(buffers)), item.offset, item.size};
}

class ItemLocator final : public ChunkLocator {
 public:
  ItemLocator(std::shared_ptr<const ItemsOfTensor> tensor, const Item& item)
      : tensor_(std::move(tensor)),
        offset_(item.bytes.offset),
        size_(item.bytes.size),
        is_zstd_(item.is_zstd) {}

  int64_t position() const override { return offset_; }

  void AddRanges(const Chunk& listed, io::RangeList& ranges) const override {
    if (is_zstd_) return;
    for (const io::Range& range : HeadersOf({listed.source, offset_, size_})) {
      ranges.push_back({range});
    }
  }

  std::optional<io::Range> Enclosing(const Chunk& listed) const override {
    if (is_zstd_) return std::nullopt;
    return io::Range{listed.source.get(), offset_, size_};
  }

 private:
  Chunk Find(const Chunk& listed, io::Batch& batch) const override {
    try {
      return tensor_->reader->Locate({{listed.source, offset_, size_}, is_zstd_}, tensor_->name,
                                     tensor_->dtype, listed.box, batch);
    } catch (const Error& error) {
      // The readers of the item's archive do not know the tensor.
      const std::string tensor = "tensor " + Quoted(tensor_->name);
      if (std::string_view(error.what()).find(tensor) != std::string_view::npos) throw;
      throw Error(error.kind(), "", fmt::format("{} (reading {})", error.what(), tensor),
                  error.system_error());
    }
  }

  std::shared_ptr<const ItemsOfTensor> tensor_;
  int64_t offset_;
  int64_t size_;
  bool is_zstd_;
};

}  // namespace

Chunk DeferredChunk(std::shared_ptr<const ItemsOfTensor> tensor, Box box, Item item) {
  auto locator = std::make_shared<ItemLocator>(std::move(tensor), item);
  return Chunk::Deferred(std::move(box), std::move(item.bytes.source), std::move(locator));
}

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

Chunk ItemReader::Locate(const Item& item, const std::string& name, DType dtype, const Box& box,
                         io::Batch& batch) {
  const std::string& path = item.bytes.source->name();
  const io::Extent bytes =
      item.is_zstd ? Open(item, (2 * ElementCount(box.shape) * ElementSize(dtype)) + kItemSlack)
                   : WithHeaders(item.bytes, batch);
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
