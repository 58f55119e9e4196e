#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "catalog/file_layout.h"
#include "io/store.h"
#include "tensorhaul/format.h"
#include "tensorhaul/value.h"

namespace tensorhaul::formats {

// What a format's writer is told besides the tensors.
struct Contents {
  int64_t parameters = 0;
  std::map<std::string, std::string> metadata{};
  // Where the tensors stand among other values. Those that it does not name are added by their
  // names.
  Value tree = Value::Dict();
  // Tensors with equal keys hold the same bytes, which some formats store once.
  std::map<std::string, Dims> tie_keys{};

  // These matter only for a folder.
  std::string stem = "model";
  int64_t max_shard_size = 0;
  Json index_metadata{};
};

// One way to write a checkpoint.
struct Writer {
  Format format;
  io::Output::Kind kind;
  bool has_index = false;
  // Touches no file. It leaves in `contents` what the output will hold.
  Layout (*lay_out)(Contents& contents, std::span<const TensorSpec> specs, const io::Location& path,
                    std::vector<std::string>& warnings);
};

// The writer for an output of this name. Without a format, the name decides that too.
const Writer& ChooseWriter(const io::Location& path, std::optional<Format> format);
// The writer of one safetensors file, whatever it is called.
const Writer& SafetensorsFileWriter();

}  // namespace tensorhaul::formats
