#include <cstddef>
#include <cstdint>
#include <limits>

#define MSGPACK_NO_BOOST
#include <msgpack/null_visitor.hpp>
#include <msgpack/unpack.hpp>

#include "base/dims.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "extras/pack/pickles.h"
#include "extras/pack/wire.h"
#include "formats/containers/pickle/reader.h"
#include "io/source.h"

namespace tensorhaul::pack {
namespace {

uint64_t ReadBig(std::string_view bytes) {
  uint64_t value = 0;
  for (const char byte : bytes) value = (value << 8) | static_cast<uint8_t>(byte);
  return value;
}

Timestamp ReadTimestamp(std::string_view bytes) {
  constexpr int kSecondBits = 34;
  uint64_t seconds = 0;
  uint64_t nanoseconds = 0;
  if (bytes.size() == 12) {
    nanoseconds = ReadBig(bytes.substr(0, 4));
    seconds = ReadBig(bytes.substr(4));
  } else if (bytes.size() == 4 || bytes.size() == 8) {
    nanoseconds = ReadBig(bytes) >> kSecondBits;
    seconds = ReadBig(bytes) - (nanoseconds << kSecondBits);
  } else {
    Fail(ErrorKind::kCorrupt, "", "a timestamp has {} bytes", bytes.size());
  }
  if (nanoseconds >= 1'000'000'000) {
    Fail(ErrorKind::kCorrupt, "", "a timestamp has {} nanoseconds", nanoseconds);
  }
  return {static_cast<int64_t>(seconds), static_cast<uint32_t>(nanoseconds)};
}

// For a dtype that is not one of ours, all that can be said is that each element is as wide.
void CheckSize(const Array& array) {
  const std::optional<DType> dtype = DTypeFromName(array.dtype);
  const bool known = dtype && !IsBitPacked(*dtype);
  const auto unit = CheckedByteCount(array.shape, known ? ElementSize(*dtype) : 1);
  const int64_t size = std::ssize(array.bytes);
  if (unit && (known || *unit == 0 ? size == *unit : size % *unit == 0)) return;
  Fail(ErrorKind::kCorrupt, "", "an array of {} with the shape {} cannot have {} bytes",
       Quoted(array.dtype), FormatDims(array.shape), size);
}

// Builds the tree from the events of msgpack's parser, whose names its methods have.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): msgpack's visitors work so.
class TreeBuilder : public msgpack::null_visitor {
 public:
  explicit TreeBuilder(std::span<const Bytes> frames)
      : frames_(frames), used_(frames.size()), unclaimed_(std::ssize(frames[0])) {}

  Item Take() { return std::move(root_); }

  bool visit_nil() { return Put(nullptr); }
  bool visit_boolean(bool value) { return Put(value); }
  bool visit_negative_integer(int64_t value) { return Put(value); }
  bool visit_positive_integer(uint64_t value) {
    return value > std::numeric_limits<int64_t>::max() ? Put(value)
                                                       : Put(static_cast<int64_t>(value));
  }
  bool visit_float32(float value) { return Put(double{value}); }
  bool visit_float64(double value) { return Put(value); }
  bool visit_bin(const char* data, uint32_t size) { return Put(io::AsBytes({data, size})); }
  bool visit_str(const char* data, uint32_t size) {
    const std::string_view text(data, size);
    if (!IsUtf8(text)) Fail(ErrorKind::kCorrupt, "", "the string {} is not UTF-8", Quoted(text));
    return Put(text);
  }

  bool visit_ext(const char* data, uint32_t size) {
    // The size counts the code, and wraps around for a payload of 4 GiB - 1.
    if (size == 0) Fail(ErrorKind::kCorrupt, "", "an extension is too long");
    const std::string_view payload(data + 1, size - 1);
    switch (static_cast<Extension>(data[0])) {
      case Extension::kTimestamp:
        return Put(ReadTimestamp(payload));
      case Extension::kObject:
        if (std::optional<Array> array = FindNumPyValue(io::AsBytes(payload))) {
          CheckSize(*array);
          return Put(std::move(*array));
        }
        return Put(Pickle{io::AsBytes(payload), false});
      case Extension::kCallable:
        return Put(Pickle{io::AsBytes(payload), true});
      case Extension::kTensor:
        return Put(ReadArray(ArrayKind::kTorch, pickle::Document::Parse(payload, "").root()));
      case Extension::kNumPy:
        return Put(ReadArray(ArrayKind::kNumPy, pickle::Document::Parse(payload, "").root()));
      case Extension::kNested:
        return Put(ReadNested(pickle::Document::Parse(payload, "").root()));
    }
    Fail(ErrorKind::kCorrupt, "", "msgpack extension {} is not one of this format's",
         static_cast<int>(static_cast<int8_t>(data[0])));
  }

  bool start_array(uint32_t count) {
    Claim(count);
    List& list = Next().value.emplace<List>();
    list.reserve(count);
    open_.push_back({&list, &list});
    return true;
  }
  bool start_map(uint32_t count) {
    Claim(2 * int64_t{count});
    Map& map = Next().value.emplace<Map>();
    map.keys.reserve(count);
    map.values.reserve(count);
    open_.push_back({&map.keys, &map.values});
    return true;
  }
  bool end_array() {
    open_.pop_back();
    return true;
  }
  bool end_map() { return end_array(); }

  [[noreturn]] static void parse_error(size_t /*parsed*/, size_t at) {
    Fail(ErrorKind::kCorrupt, "", "frame 0 is not msgpack at its byte {}", at);
  }
  [[noreturn]] static void insufficient_bytes(size_t /*parsed*/ = 0, size_t /*at*/ = 0) {
    Fail(ErrorKind::kTruncated, "", "truncated: frame 0 ends before its value does");
  }

 private:
  // A list or map that is being filled: where its next item goes, and the one after.
  struct Open {
    List* next;
    List* after;
  };

  Item& Next() {
    if (open_.empty()) return root_;
    std::swap(open_.back().next, open_.back().after);
    return open_.back().after->emplace_back();
  }

  template <typename T>
  bool Put(T value) {
    Next().value.emplace<T>(std::move(value));
    return true;
  }

  // Each item takes a byte at least, which bounds what is reserved.
  void Claim(int64_t items) {
    unclaimed_ -= items;
    if (unclaimed_ < 0) insufficient_bytes();
    if (std::ssize(open_) >= kMaxDepth) {
      Fail(ErrorKind::kUnsupported, "", "the value nests deeper than the limit of {}", kMaxDepth);
    }
  }

  Array ReadArray(ArrayKind kind, const pickle::Node& description) {
    const auto dtype = description.at(0).AsString();
    auto shape = description.at(1).AsDims();
    const auto frame = description.at(2).AsInt();
    if (!dtype || !shape || !frame || description.items.size() != 3 || !IsUtf8(*dtype)) {
      Fail(ErrorKind::kCorrupt, "", "an array is not described as (dtype, shape, frame)");
    }
    if (*frame < 1 || *frame >= std::ssize(frames_)) {
      Fail(ErrorKind::kCorrupt, "", "an array is said to be in frame {}, but there are {} frames",
           *frame, frames_.size());
    }
    if (used_[*frame]) Fail(ErrorKind::kCorrupt, "", "two arrays claim frame {}", *frame);
    used_[*frame] = true;
    Array array{kind, std::string(*dtype), std::move(*shape), frames_[*frame]};
    CheckSize(array);
    return array;
  }

  Nested ReadNested(const pickle::Node& description) {
    const auto layout = description["layout"].AsString();
    const pickle::Node& tensors = description["tensors"];
    if ((layout != "jagged" && layout != "strided") || !tensors.is_sequence()) {
      Fail(ErrorKind::kCorrupt, "", "a nested tensor lacks its layout or its components");
    }
    Nested nested{layout == "jagged", {}, description["ragged_dim"].AsInt()};
    nested.components.reserve(tensors.items.size());
    for (const pickle::Node* tensor : tensors.items) {
      const Array& added = nested.components.emplace_back(ReadArray(ArrayKind::kTorch, *tensor));
      const Array& first = nested.components.front();
      if (added.dtype != first.dtype || added.shape.size() != first.shape.size()) {
        Fail(ErrorKind::kCorrupt, "", "a nested tensor's components differ in dtype or rank");
      }
    }
    return nested;
  }

  std::span<const Bytes> frames_;
  std::vector<bool> used_;
  int64_t unclaimed_;
  Item root_;
  std::vector<Open> open_;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace

ConstTensorView Array::view() const {
  const std::optional<DType> known = DTypeFromName(dtype);
  if (!known || IsBitPacked(*known)) {
    Fail(ErrorKind::kUnsupported, "", "{} is not one of tensorhaul's dtypes", Quoted(dtype));
  }
  return {bytes.data(), *known, shape};
}

const Item& Item::At(std::string_view key) const {
  const Map& map = As<Map>();
  for (size_t i = map.keys.size(); i-- > 0;) {
    const auto* text = std::get_if<std::string_view>(&map.keys[i].value);
    if (text != nullptr && *text == key) return map.values[i];
  }
  Fail(ErrorKind::kInvalidArgument, "", "the map has no key {}", Quoted(key));
}

Item Decode(std::span<const Bytes> frames) {
  if (frames.empty()) Fail(ErrorKind::kCorrupt, "", "there are no frames, so there is no value");
  const std::string_view head = AsText(frames[0]);
  if (head == kPickleMarker) {
    if (frames.size() < 2)
      Fail(ErrorKind::kTruncated, "", "truncated: the pickle frame is missing");
    return {Pickle{frames[1]}};
  }
  TreeBuilder builder(frames);
  size_t parsed = 0;
  if (!msgpack::parse(head.data(), head.size(), parsed, builder)) TreeBuilder::insufficient_bytes();
  if (parsed != head.size()) {
    Fail(ErrorKind::kCorrupt, "", "frame 0 has {} bytes after its value", head.size() - parsed);
  }
  return builder.Take();
}

Item Unpack(Bytes buffer) { return Decode(UnpackFrames(buffer)); }

}  // namespace tensorhaul::pack
