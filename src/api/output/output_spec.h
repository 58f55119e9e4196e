#pragma once

#include <map>
#include <string>
#include <vector>

#include "exec/producer.h"
#include "formats/writers.h"

namespace tensorhaul::api {

// All that goes into an output, whatever its format.
struct OutputSpec : formats::Contents {
  exec::Producers tensors{};

  // These matter only for a folder.
  Json config{};
  io::Location side_folder{};
  std::vector<std::string> side_files{};  // Relative to `side_folder`.
  std::map<std::string, Json> edited_side_files{};
  std::map<std::string, std::string> text_files{};

  // Adds a tensor's values as `dtype`, and notes what it is tied to.
  void Add(views::LogicalTensor tensor, DType dtype, int64_t group);

  // Lays out config.json and the side files. Each of the latter is added as a tensor of bytes, so
  // that the engine copies it.
  Layout LayOutSideFiles();
};

// Throws unless a `dtype` option, which casts the floating tensors, is absent or floating.
void CheckCastsFloats(std::optional<DType> dtype);

// For an output that has no index.
void WarnOfLostIndexMetadata(const OutputSpec& output, std::vector<std::string>& warnings);

}  // namespace tensorhaul::api
