#pragma once

#include <span>
#include <string>
#include <vector>

#include "api/collective/message.h"
#include "catalog/file_layout.h"
#include "plan/slab_routes.h"

// The order that a rank gets for a safetensors output.
namespace tensorhaul::api {

struct WeightFile {
  std::string name;
  int64_t size = 0;
  std::vector<Framing> framing{};  // Only the file's owner is told of it, and writes it.
};

struct SlabOrder {
  bool shares_files = false;
  std::vector<WeightFile> files{};
  // Those that the rank writes; and those that it sends to, each with only its own fragment.
  std::vector<plan::Route> routes{};

  static SlabOrder Read(MessageReader& order);
};

// These two write it, in this order, for all ranks at once.
void WriteFileList(std::span<MessageWriter> orders, bool shares_files,
                   std::span<const WeightFile> files, const Dims& owners);
void WriteRoute(std::span<MessageWriter> orders, const plan::Route& route);

}  // namespace tensorhaul::api
