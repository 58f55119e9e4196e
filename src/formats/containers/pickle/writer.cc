#include "formats/containers/pickle/writer.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/fail.h"
#include "base/little_endian.h"
#include "base/text.h"

namespace tensorhaul::pickle {

Writer& Writer::Emit(Op op) {
  out_ += static_cast<char>(op);
  return *this;
}

Writer& Writer::Counted(Op op, int width, std::string_view bytes) {
  if (bytes.size() > std::numeric_limits<uint32_t>::max()) {
    Fail(ErrorKind::kUnsupported, "", "a value of {} bytes is too large to pickle", bytes.size());
  }
  AppendLittle(Emit(op).out_, bytes.size(), width);
  out_ += bytes;
  return *this;
}

Writer& Writer::Int(int64_t value) {
  if (value >= 0 && value < 256) {
    AppendLittle(Emit(Op::kBinInt1).out_, value, 1);
  } else if (value == static_cast<int32_t>(value)) {
    AppendLittle(Emit(Op::kBinInt).out_, value, 4);
  } else {
    std::string bytes;
    AppendLittle(bytes, value, 8);
    BigInt(bytes);
  }
  return *this;
}

Writer& Writer::BigInt(std::string_view bytes) {
  return bytes.size() < 256 ? Counted(Op::kLong1, 1, bytes) : Counted(Op::kLong4, 4, bytes);
}

Writer& Writer::Float(double value) {
  AppendLittle(Emit(Op::kBinFloat).out_, __builtin_bswap64(std::bit_cast<uint64_t>(value)), 8);
  return *this;
}

Writer& Writer::String(std::string_view text) { return Counted(Op::kBinUnicode, 4, text); }

Writer& Writer::Bytes(std::string_view bytes) {
  return Global("_codecs:encode").Mark().String(Latin1ToUtf8(bytes)).String("latin1").Call();
}

Writer& Writer::Ints(const Dims& values) {
  Mark();
  for (const int64_t value : values) Int(value);
  return Tuple();
}

Writer& Writer::Global(std::string_view name) {
  // A line break would end the name, and what follows it would be taken for opcodes.
  if (std::ranges::count(name, ':') != 1 || name.find('\n') != std::string_view::npos) {
    Fail(ErrorKind::kInvalidArgument, "", "{} is not a name of the form module:name", Quoted(name));
  }
  const size_t colon = name.find(':');
  // Protocol 2 cannot name a nested class, so each level is fetched from the one before.
  const auto nested = std::ranges::count(name.substr(colon), '.');
  for (int64_t i = 0; i < nested; ++i) Global("builtins:getattr").Mark();
  size_t dot = name.find('.', colon);
  Emit(Op::kGlobal);
  out_ += fmt::format("{}\n{}\n", name.substr(0, colon), name.substr(0, dot).substr(colon + 1));
  while (dot != std::string_view::npos) {
    const size_t next = name.find('.', dot + 1);
    String(name.substr(0, next).substr(dot + 1)).Call();
    dot = next;
  }
  return *this;
}

int64_t Writer::Remember() {
  AppendLittle(Emit(Op::kLongBinPut).out_, remembered_, 4);
  return remembered_++;
}

Writer& Writer::Recall(int64_t number) {
  AppendLittle(Emit(Op::kLongBinGet).out_, number, 4);
  return *this;
}

std::string Writer::Finish() { return std::move(Emit(Op::kStop).out_); }

}  // namespace tensorhaul::pickle
