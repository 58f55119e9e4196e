#include <algorithm>
#include <bit>

#define MSGPACK_NO_BOOST
#include <msgpack/pack.hpp>

#include "base/dims.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "extras/pack/copies.h"
#include "extras/pack/wire.h"
#include "formats/containers/pickle/writer.h"
#include "io/source.h"

namespace tensorhaul::pack {
namespace {

constexpr int64_t kWidestAlignment = 16;

// A msgpack packer that appends to a string.
class Out {
 public:
  explicit Out(std::string& text) : text_(text) {}
  msgpack::packer<Out>* operator->() { return &packer_; }
  void write(const char* data, size_t size) { text_.append(data, size); }

 private:
  std::string& text_;
  msgpack::packer<Out> packer_{*this};
};

uint32_t Length(int64_t length, std::string_view what) {
  if (length < 0 || length > kMaxField) {
    Fail(ErrorKind::kUnsupported, "", "{} has a length of {}, but msgpack's must be under 4 GiB",
         what, length);
  }
  return length;
}

void AppendBig(std::string& out, uint64_t value, int width) {
  for (int i = width; i-- > 0;) out += static_cast<char>(value >> (8 * i));
}

void AppendExtension(std::string& out, Extension code, std::string_view payload) {
  Out(out)->pack_ext(Length(std::ssize(payload), "a pickle"), static_cast<int8_t>(code));
  out += payload;
}

pickle::Writer& Describe(pickle::Writer& out, std::string_view dtype, const Dims& shape,
                         int64_t frame) {
  return out.String(dtype).Ints(shape).Int(frame).Emit(pickle::Op::kTuple3);
}

void AppendArray(std::string& out, ArrayKind kind, std::string_view dtype, const Dims& shape,
                 int64_t frame) {
  pickle::Writer description;
  AppendExtension(out, kind == ArrayKind::kTorch ? Extension::kTensor : Extension::kNumPy,
                  Describe(description, dtype, shape, frame).Finish());
}

}  // namespace

Message Message::OfPickle(Bytes pickle) {
  Message message;
  message.Next() = kPickleMarker;
  Tensor& copy = message.gathered_.emplace_back(DType::kU8, Dims{std::ssize(pickle)});
  std::ranges::copy(pickle, static_cast<std::byte*>(copy.data()));
  message.AddPayload(copy.const_view());
  return message;
}

std::string& Message::Next(int64_t children) {
  if (missing_ == 0) {
    Fail(ErrorKind::kInvalidArgument, "", "a message holds one value, and this one is complete");
  }
  missing_ += children - 1;
  return head_;
}

void Message::CheckComplete() const {
  if (missing_ == 0) return;
  Fail(ErrorKind::kInvalidArgument, "", "the message lacks {} of its values", missing_);
}

Message& Message::AddNone() {
  Out(Next())->pack_nil();
  return *this;
}

Message& Message::AddBool(bool value) {
  Out out(Next());
  value ? out->pack_true() : out->pack_false();
  return *this;
}

Message& Message::AddInt(int64_t value) {
  Out(Next())->pack_int64(value);
  return *this;
}

Message& Message::AddUnsigned(uint64_t value) {
  Out(Next())->pack_uint64(value);
  return *this;
}

Message& Message::AddFloat(double value) {
  // Some releases of the library's pack_double write 2.0 and -0.0 as integers.
  AppendBig(Next() += '\xCB', std::bit_cast<uint64_t>(value), 8);
  return *this;
}

Message& Message::AddString(std::string_view utf8) {
  const uint32_t length = Length(std::ssize(utf8), "a string");
  if (!IsUtf8(utf8)) Fail(ErrorKind::kInvalidArgument, "", "{} is not UTF-8", Quoted(utf8));
  Out(Next())->pack_str(length);
  head_ += utf8;
  return *this;
}

Message& Message::AddBytes(Bytes bytes) {
  const uint32_t length = Length(std::ssize(bytes), "a run of bytes");
  Out(Next())->pack_bin(length);
  head_ += AsText(bytes);
  return *this;
}

Message& Message::AddTimestamp(Timestamp time) {
  if (time.nanoseconds >= 1'000'000'000) {
    Fail(ErrorKind::kInvalidArgument, "", "{} nanoseconds are a second or more", time.nanoseconds);
  }
  std::string payload;
  AppendBig(payload, time.nanoseconds, 4);
  AppendBig(payload, time.seconds, 8);
  AppendExtension(Next(), Extension::kTimestamp, payload);
  return *this;
}

Message& Message::AddPickle(const Pickle& pickle) {
  Length(std::ssize(pickle.bytes), "a pickle");
  AppendExtension(Next(), pickle.callable ? Extension::kCallable : Extension::kObject,
                  AsText(pickle.bytes));
  return *this;
}

Message& Message::AddList(int64_t count) {
  const uint32_t length = Length(count, "a list");
  Out(Next(count))->pack_array(length);
  return *this;
}

Message& Message::AddMap(int64_t count) {
  const uint32_t length = Length(count, "a map");
  Out(Next(2 * count))->pack_map(length);
  return *this;
}

int64_t Message::AddPayload(const ConstTensorView& tensor) {
  const int64_t width = ElementSize(tensor.dtype);
  const auto size = CheckedByteCount(tensor.shape, width);
  const Dims& strides = tensor.strides;
  if (!size || IsBitPacked(tensor.dtype) || (*size > 0 && tensor.data == nullptr) ||
      (!strides.empty() && strides.size() != tensor.shape.size()) ||
      std::ranges::any_of(strides, [](int64_t stride) { return stride < 0; })) {
    Fail(ErrorKind::kInvalidArgument, "", "not a valid tensor: {} of shape {} with strides {}",
         DTypeName(tensor.dtype), FormatDims(tensor.shape), FormatDims(strides));
  }
  const bool dense = *size == 0 || strides.empty() || IsRowMajor(tensor.shape, strides);
  payloads_.push_back({Bytes(static_cast<const std::byte*>(tensor.data), *size), width,
                       dense ? ConstTensorView{} : tensor});
  return std::ssize(payloads_);
}

Message& Message::AddTensor(const ConstTensorView& tensor, ArrayKind kind) {
  const int64_t frame = AddPayload(tensor);
  AppendArray(Next(), kind, DTypeName(tensor.dtype), tensor.shape, frame);
  return *this;
}

Message& Message::AddArray(const Array& array) {
  const auto count = CheckedByteCount(array.shape, 1);
  const int64_t size = std::ssize(array.bytes);
  const int64_t width = count.value_or(0) > 0 ? size / *count : 0;
  const std::optional<DType> known = DTypeFromName(array.dtype);
  if (!count || width * *count != size || (known && size > 0 && width != ElementSize(*known)) ||
      (known && size == 0 && *count > 0)) {
    Fail(ErrorKind::kInvalidArgument, "", "{} bytes are not an array of {} with the shape {}", size,
         Quoted(array.dtype), FormatDims(array.shape));
  }
  AppendArray(Next(), array.kind, array.dtype, array.shape, std::ssize(payloads_) + 1);
  payloads_.push_back({array.bytes, std::clamp<int64_t>(width & -width, 1, kWidestAlignment)});
  return *this;
}

Message& Message::AddNested(std::span<const ConstTensorView> components, bool jagged) {
  return AddComponents(components, jagged, 0);
}

Message& Message::AddJagged(std::span<const ConstTensorView> components, int64_t ragged_dim) {
  if (components.empty() || ragged_dim < 0 || ragged_dim >= std::ssize(components[0].shape)) {
    Fail(ErrorKind::kInvalidArgument, "", "a jagged tensor needs a component with a dimension {}",
         ragged_dim);
  }
  return AddComponents(components, true, ragged_dim);
}

Message& Message::AddComponents(std::span<const ConstTensorView> components, bool jagged,
                                int64_t ragged_dim) {
  pickle::Writer out;
  out.Emit(pickle::Op::kEmptyDict).Mark().String("layout").String(jagged ? "jagged" : "strided");
  // TransferQueue ignores this key.
  if (ragged_dim != 0) out.String("ragged_dim").Int(ragged_dim);
  out.String("tensors").Emit(pickle::Op::kEmptyList).Mark();
  for (const ConstTensorView& component : components) {
    Describe(out, DTypeName(component.dtype), component.shape, AddPayload(component));
  }
  out.Emit(pickle::Op::kAppends).Emit(pickle::Op::kSetItems);
  AppendExtension(Next(), Extension::kNested, out.Finish());
  return *this;
}

std::vector<Bytes> Message::Frames(const JobOptions& job) {
  CheckComplete();
  std::vector<Bytes> frames = {io::AsBytes(head_)};
  Copies copies;
  for (const Payload& payload : payloads_) {
    frames.push_back(payload.bytes);
    if (payload.strided.data == nullptr) continue;
    Tensor& dense = gathered_.emplace_back(payload.strided.dtype, payload.strided.shape);
    auto* const data = static_cast<std::byte*>(dense.data());
    copies.AddStrided(payload.strided, data);
    frames.back() = {data, payload.bytes.size()};
  }
  copies.Run(job);
  return frames;
}

}  // namespace tensorhaul::pack
