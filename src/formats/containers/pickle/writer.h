#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "formats/containers/pickle/opcodes.h"
#include "tensorhaul/tensor.h"

namespace tensorhaul::pickle {

// Writes protocol 2 in postfix order. The methods use only opcodes that
// torch.load(weights_only=True) takes. A tuple, for one, is Mark(), its items, Tuple().
class Writer {
 public:
  Writer& Emit(Op op);
  Writer& Mark() { return Emit(Op::kMark); }
  Writer& Tuple() { return Emit(Op::kTuple); }
  // Ends the arguments, begun with Mark(), of the callable that was written before them.
  Writer& Call() { return Tuple().Emit(Op::kReduce); }

  Writer& None() { return Emit(Op::kNone); }
  Writer& Bool(bool value) { return Emit(value ? Op::kNewTrue : Op::kNewFalse); }
  Writer& Int(int64_t value);
  // Little-endian two's complement. weights_only takes up to 255 bytes.
  Writer& BigInt(std::string_view bytes);
  Writer& Float(double value);
  Writer& String(std::string_view text);
  Writer& Bytes(std::string_view bytes);
  // A tuple of integers.
  Writer& Ints(const Dims& values);
  // "module:name".
  Writer& Global(std::string_view name);

  // Remembers the value just written, and gives the number that Recall takes.
  int64_t Remember();
  Writer& Recall(int64_t number);

  // Ends the pickle. The writer may not be used afterwards.
  std::string Finish();

 private:
  Writer& Counted(Op op, int width, std::string_view bytes);

  std::string out_ = "\x80\x02";
  int64_t remembered_ = 0;
};

}  // namespace tensorhaul::pickle
