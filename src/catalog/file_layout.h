#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/dims.h"
#include "tensorhaul/dtype.h"
#include "tensorhaul/sharding.h"

namespace tensorhaul {

// What a writer needs to know of a tensor to find a place for it.
struct TensorSpec {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape{};  // For the bit-packed dtypes, the declared shape.
  int64_t size_bytes = 0;
  // Neighbours with one group number, such as a weight and its scale, stay in one file.
  int64_t group = 0;
};

// Bytes of the format's own: a header, a directory, padding.
struct Framing {
  int64_t offset = 0;
  std::string bytes;
};

// One output file. Its framing and its tensors together fill it.
struct FileLayout {
  // Where the row-major bytes of one tensor, or of a part of it, go.
  struct Slot {
    size_t tensor = 0;  // An index into the specs.
    int64_t offset = 0;
    // Ascending intervals with a step of one. Empty for the whole tensor.
    Selection part{};
  };

  std::string name;  // Relative to the output folder; empty if the output is this one file.
  int64_t size = 0;
  std::vector<Slot> slots{};    // In file order.
  bool bypasses_cache = false;  // Nobody will read it soon.
  bool needs_crcs = false;
  // With `needs_crcs`, it is called once the tensors are written, with the CRC-32 of each slot.
  std::function<std::vector<Framing>(std::span<const uint32_t> crcs)> framing{};

  // With `needs_crcs`: for each slot, the two places in the framing that hold its CRC-32.
  std::vector<std::array<int64_t, 2>> crc_offsets{};

  // A file that holds no tensor.
  static FileLayout OfText(std::string name, std::string text) {
    FileLayout file{.name = std::move(name), .size = std::ssize(text)};
    file.framing = [text = std::move(text)](std::span<const uint32_t>) {
      return std::vector<Framing>{{0, text}};
    };
    return file;
  }
};

// A writer turns specs into this, and touches no file. Files are written in this order.
using Layout = std::vector<FileLayout>;

}  // namespace tensorhaul
