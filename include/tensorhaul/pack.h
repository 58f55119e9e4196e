#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tensorhaul/error.h"
#include "tensorhaul/export.h"
#include "tensorhaul/job.h"
#include "tensorhaul/tensor.h"

// TransferQueue's wire format. A value becomes frames: one of msgpack, then one for each tensor.
// The frames travel as they are, or packed into one buffer behind a table.
namespace tensorhaul::pack {

using Bytes = std::span<const std::byte>;

// How deep lists and maps may nest in what is decoded.
inline constexpr int kMaxDepth = 1000;

// What a Python reader makes of an array.
enum class ArrayKind : uint8_t { kTorch, kNumPy, kNumPyScalar };

// Row-major elements in someone else's memory, which need not be aligned.
struct TENSORHAUL_API Array {
  ArrayKind kind = ArrayKind::kTorch;
  // As torch or NumPy spells it: "bfloat16", ">f4", "<U7".
  std::string dtype{};
  Dims shape{};
  Bytes bytes{};

  // Throws kUnsupported if no DType has that name.
  ConstTensorView view() const;
};

// One of torch's nested tensors.
struct Nested {
  bool jagged = false;
  std::vector<Array> components{};
  // The dimension of the components in which a jagged one's may differ. If it is absent, that is
  // the one in which they do, or else the first.
  std::optional<int64_t> ragged_dim{};
};

// A Python object that the format has no other way to hold. Loading it may run any code.
struct TENSORHAUL_API Pickle {
  Bytes bytes{};
  bool callable = false;

  // For messages, such as "argparse.Namespace". Found without running anything.
  std::string TypeName() const;
};

// Since 1970, in UTC.
struct Timestamp {
  int64_t seconds = 0;
  uint32_t nanoseconds = 0;
};

struct Item;
using List = std::vector<Item>;
struct Map {
  List keys;
  List values;
};

// A decoded value. Its strings, bytes and arrays point into the frames.
struct TENSORHAUL_API Item {
  // A uint64_t is used only for what an int64_t cannot hold.
  std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string_view, Bytes, Timestamp,
               List, Map, Array, Nested, Pickle>
      value{};

  // Throws kInvalidArgument if the item is something else.
  template <typename T>
  const T& As() const {
    if (const T* found = std::get_if<T>(&value)) return *found;
    throw Error(ErrorKind::kInvalidArgument, "", "the item is not of the type that was asked for");
  }
  // The value of a map's string key. Throws kInvalidArgument if there is none.
  const Item& At(std::string_view key) const;
};

// One value to send, written in prefix order: AddMap(1).AddString("x").AddTensor(x).
// Tensors are not copied, so their memory must outlive the message.
class TENSORHAUL_API Message {
 public:
  // A whole value as one pickle, for what msgpack cannot hold, such as a cycle.
  static Message OfPickle(Bytes pickle);

  Message& AddNone();
  Message& AddBool(bool value);
  Message& AddInt(int64_t value);
  Message& AddUnsigned(uint64_t value);
  Message& AddFloat(double value);
  Message& AddString(std::string_view utf8);
  Message& AddBytes(Bytes bytes);
  Message& AddTimestamp(Timestamp time);
  Message& AddPickle(const Pickle& pickle);
  // To be followed by `count` values, or by as many pairs of key and value.
  Message& AddList(int64_t count);
  Message& AddMap(int64_t count);
  // Strides may be zero, but not negative. `kind` is kTorch or kNumPy.
  Message& AddTensor(const ConstTensorView& tensor, ArrayKind kind = ArrayKind::kTorch);
  // The same for any dtype that the reader knows by name.
  Message& AddArray(const Array& array);
  Message& AddNested(std::span<const ConstTensorView> components, bool jagged);
  // A jagged one that keeps its ragged dimension, even if its components are equally long.
  Message& AddJagged(std::span<const ConstTensorView> components, int64_t ragged_dim);

  // The bytes that PackBatch writes. Throws kUnsupported if an offset or a size would reach 4 GiB.
  int64_t PackedSize() const;

  // The frames, valid as long as the message and its tensors. Only strided tensors are copied.
  std::vector<Bytes> Frames(const JobOptions& job = {});

 private:
  friend struct Parts;

  // A frame after the first. Row-major elements have no `strided.data`.
  struct Payload {
    Bytes bytes{};
    int64_t alignment = 1;
    ConstTensorView strided{};
  };

  std::string& Next(int64_t children = 0);
  void CheckComplete() const;
  int64_t AddPayload(const ConstTensorView& tensor);
  Message& AddComponents(std::span<const ConstTensorView> components, bool jagged,
                         int64_t ragged_dim);

  std::string head_;
  std::vector<Payload> payloads_;
  std::vector<Tensor> gathered_;
  int64_t missing_ = 1;
};

// Writes the first PackedSize() bytes of each message's buffer. Each tensor is aligned to its
// element size from the buffer's start, and the padding is zero. Nothing is written if a buffer is
// too short, or overlaps another or a tensor.
TENSORHAUL_API void PackBatch(std::span<const Message> messages,
                              std::span<const std::span<std::byte>> buffers,
                              const JobOptions& job = {});

// The value in frames, or in a packed buffer. Copies no tensor and runs no pickle.
// Throws kTruncated or kCorrupt if the bytes are short or inconsistent.
TENSORHAUL_API Item Decode(std::span<const Bytes> frames);
TENSORHAUL_API Item Unpack(Bytes buffer);

// The same for frames of any content, which are packed with no padding.
TENSORHAUL_API int64_t PackedSize(std::span<const Bytes> frames);
TENSORHAUL_API void PackFrames(std::span<const Bytes> frames, std::span<std::byte> buffer,
                               const JobOptions& job = {});
TENSORHAUL_API std::vector<Bytes> UnpackFrames(Bytes buffer);

}  // namespace tensorhaul::pack
