#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/store.h"
#include "tensorhaul/tensor.h"
#include "tensorhaul/value.h"

// A recording is one data file of blobs, and an index for each module. docs/formats/calls.md
// describes both.
namespace tensorhaul::calls {

// A range of the data file.
struct Blob {
  int64_t offset = 0;
  int64_t size = 0;
  uint32_t crc32 = 0;
};

struct TensorEntry {
  DType dtype = DType::kU8;
  Dims shape{};
  Dims strides{};
  Blob elements{};
};

// One call, which is itself stored as a blob.
struct Record {
  Value arguments{};
  std::vector<TensorEntry> tensors{};

  std::string Dump() &&;
  // Each tensor's strides stay within its blob, and that within `data`.
  static Record Parse(std::string_view bytes, const io::Source& data);
};

struct Index {
  std::string module{};
  std::string data_name{};
  int64_t data_size = 0;
  std::vector<Blob> records{};

  std::string Dump() const;
  // The records lie within `data_size`.
  static Index Read(const io::Location& file);
};

std::string IndexName(std::string_view module);
// The module's name as the file's spells it; nothing if that is no index.
std::optional<std::string_view> ModuleOfIndex(std::string_view file_name);

std::string NewDataName();
bool IsDataName(std::string_view file_name);

}  // namespace tensorhaul::calls
