#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "catalog/catalog.h"

namespace tensorhaul::formats::safetensors {

struct Header {
  std::vector<StoredTensor> tensors;  // In the header's order.
  std::vector<size_t> by_offset;      // Their positions, in the order of their bytes.
  std::map<std::string, std::string> metadata;
  bool has_metadata = false;  // Even if it is empty.
};

// Parses and validates the safetensors image that begins at `start`. If `ends_source`, no byte may
// follow its last tensor.
Header ReadHeader(const io::SourcePtr& source, int64_t start, bool ends_source);

// Whether a file's first bytes are those of a safetensors file, whole or truncated.
bool Sniff(std::string_view head);

Catalog Read(const io::SourcePtr& source);

}  // namespace tensorhaul::formats::safetensors
