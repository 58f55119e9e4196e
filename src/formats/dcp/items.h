#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "catalog/catalog.h"
#include "formats/containers/zip/inflate.h"
#include "formats/dcp/hf_distributed.h"

namespace tensorhaul::formats::dcp {

// Where the metadata says that one chunk or bytes item lies.
struct Item {
  io::Extent bytes{};
  bool is_zstd = false;
};

// Opens the items of one checkpoint, from any number of threads.
class ItemReader {
 public:
  const std::shared_ptr<zip::Inflater>& inflater() const { return inflater_; }

  // The item's bytes, decompressed. They may not expand beyond `limit`.
  io::Extent Open(const Item& item, int64_t limit) const;

  // The chunk that `item` holds of tensor `name`. Throws unless it has this dtype and shape.
  // `batch` may hold the item's headers.
  Chunk Locate(const Item& item, const std::string& name, DType dtype, const Box& box,
               io::Batch& batch);

 private:
  struct Image {
    std::unordered_map<std::string, StoredTensor> tensors;
    Origins origins;
  };

  StoredTensor FromImage(const Item& item, const std::string& name, const Dims& origin);

  std::shared_ptr<zip::Inflater> inflater_ = std::make_shared<zip::Inflater>();
  std::mutex mutex_;
  std::map<std::pair<const io::Source*, int64_t>, Image> images_;
};

// What all chunks of one tensor share, since there may be millions of them.
struct ItemsOfTensor {
  std::shared_ptr<ItemReader> reader;
  std::string name;
  DType dtype;
};

// A chunk whose item is read on first use.
Chunk DeferredChunk(std::shared_ptr<const ItemsOfTensor> tensor, Box box, Item item);

}  // namespace tensorhaul::formats::dcp
