#pragma once

#include <cstdint>
#include <string_view>

#include "tensorhaul/pack.h"

namespace tensorhaul::pack {

// msgpack extension codes. All but the timestamp hold a pickle.
enum class Extension : int8_t {
  kTimestamp = -1,
  kObject = 1,
  kCallable = 2,
  kTensor = 3,
  kNested = 4,
  kNumPy = 5,
};

// A first frame that is not msgpack, and says that the second is a pickle of the whole value.
inline constexpr std::string_view kPickleMarker = "\xC1\xFE\xED";

inline constexpr int64_t kMaxField = 0xFFFFFFFF;

inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// What the files of this folder see of a message.
struct Parts {
  using Payload = Message::Payload;

  explicit Parts(const Message& message) : head(message.head_), payloads(message.payloads_) {
    message.CheckComplete();
  }

  std::string_view head;
  std::span<const Payload> payloads;
};

}  // namespace tensorhaul::pack
