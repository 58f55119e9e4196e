#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/dims.h"

// The bytes that the ranks of one save pass to each other. They are never stored.
namespace tensorhaul::api {

class MessageWriter {
 public:
  // The number is not negative.
  MessageWriter& Int(int64_t value);
  MessageWriter& String(std::string_view text);
  MessageWriter& Ints(const Dims& values);
  MessageWriter& Region(const Box& box) { return Ints(box.origin).Ints(box.shape); }

  std::string Finish() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Each call throws if the message ends too early.
class MessageReader {
 public:
  explicit MessageReader(std::string_view bytes) : rest_(bytes) {}

  int64_t Int();
  std::string_view String() { return Take(Int()); }
  Dims Ints();
  Box Region();
  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view Take(int64_t size);

  std::string_view rest_;
};

}  // namespace tensorhaul::api
