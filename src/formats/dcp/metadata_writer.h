#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dims.h"
#include "catalog/catalog.h"
#include "tensorhaul/dtype.h"
#include "tensorhaul/value.h"

namespace tensorhaul::formats::dcp {

// Where a chunk or a bytes item is stored.
struct Place {
  int64_t rank = 0;
  int64_t file = 0;  // Among that rank's.
  int64_t offset = 0;
  int64_t length = 0;

  std::string file_name() const;
};

// One name of the flattened tree.
struct Listed {
  std::string name;
  std::vector<Value> path;
  std::optional<DType> dtype{};  // Nothing for a bytes item, which has one chunk.
  Dims shape{};
  std::vector<std::pair<Box, Place>> chunks{};
};

// The contents of ".metadata": a pickle, and after it, where torch does not look, its checksum.
std::string WithChecksum(std::string pickle);
std::string WriteMetadata(std::span<const Listed> entries,
                          const std::map<std::string, std::string>& metadata,
                          const LostTypes& types);

// False if the contents of a metadata file end in a checksum that is not theirs.
bool PassesChecksum(std::string_view contents);

}  // namespace tensorhaul::formats::dcp
