#include "api/collective/message.h"

#include <utility>

#include "base/fail.h"

namespace tensorhaul::api {

// A number takes seven bits to a byte, and the top bit says that more follow.
MessageWriter& MessageWriter::Int(int64_t value) {
  auto bits = static_cast<uint64_t>(value);
  for (; bits > 0x7F; bits >>= 7) bytes_ += static_cast<char>(bits | 0x80);
  bytes_ += static_cast<char>(bits);
  return *this;
}

MessageWriter& MessageWriter::String(std::string_view text) {
  Int(std::ssize(text)).bytes_ += text;
  return *this;
}

MessageWriter& MessageWriter::Ints(const Dims& values) {
  Int(std::ssize(values));
  for (const int64_t value : values) Int(value);
  return *this;
}

std::string_view MessageReader::Take(int64_t size) {
  if (size < 0 || std::cmp_greater(size, rest_.size())) {
    Fail(ErrorKind::kCorrupt, "",
         "a rank's message makes no sense; do all ranks run one version of tensorhaul?");
  }
  return std::exchange(rest_, rest_.substr(size)).substr(0, size);
}

int64_t MessageReader::Int() {
  uint64_t bits = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(Take(1)[0]);
    bits |= uint64_t{byte & 0x7FU} << shift;
    if (byte <= 0x7F) break;
  }
  return static_cast<int64_t>(bits);
}

Dims MessageReader::Ints() {
  Dims values;
  for (int64_t left = Int(); left > 0; --left) values.push_back(Int());
  return values;
}

Box MessageReader::Region() {
  Dims origin = Ints();
  return {std::move(origin), Ints()};
}

}  // namespace tensorhaul::api
