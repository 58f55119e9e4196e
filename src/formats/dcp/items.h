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
  Chunk Locate(const Item& item, const std::string& name, DType dtype, const Box& box);

 private:
  struct Image {
    std::unordered_map<std::string, StoredTensor> tensors;
    Origins origins;
  };

  // The item's bytes, with its first and last ones in memory.
  io::Extent WithHeaders(const io::Extent& item);
  StoredTensor FromImage(const Item& item, const std::string& name, const Dims& origin);

  std::shared_ptr<zip::Inflater> inflater_ = std::make_shared<zip::Inflater>();
  std::mutex mutex_;
  std::map<std::pair<const io::Source*, int64_t>, Image> images_;
  // What came with the end of an item, and is the start of the next one.
  std::map<std::pair<const io::Source*, int64_t>, std::string> heads_;
};

}  // namespace tensorhaul::formats::dcp
