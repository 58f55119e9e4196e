#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace tensorhaul {

// What a checkpoint holds, as a tree: Python's plain values, tensors by name, and inert
// descriptions of everything else. Nothing that a Value names has been imported or called.
struct Value {
  enum class Kind : uint8_t {
    kNone,
    kBool,    // integer
    kInt,     // integer
    kBigInt,  // text: little-endian two's complement
    kFloat,   // real
    kString,  // text
    kBytes,   // text
    kList,    // items
    kTuple,
    kSet,
    kDict,         // items: key, value, key, value, ...
    kOrderedDict,  // The same, with `attributes` such as a state dict's _metadata.
    kTensor,       // text: its name in the checkpoint. Also `attributes` and the two flags.
    kGlobal,       // text: "module:name" of a class, function or constant, such as "torch:float32"
    kCall,         // items: see Part. Stands for callable(*arguments).
    kInstance,     // items: see Part. Stands for callable.__new__(callable, *arguments).
    kCycle,        // The value that encloses this one, `integer` levels up.
  };
  // The five items of a kCall or kInstance, as in Python's __reduce__: any value, a tuple, any
  // value (None if there is no state), a list and a dict.
  enum Part : uint8_t { kCallable, kArguments, kState, kAppended, kEntries };

  Kind kind = Kind::kNone;
  bool is_parameter = false;
  bool requires_grad = false;
  int64_t integer = 0;
  double real = 0;
  std::string text{};
  std::vector<Value> items{};
  std::vector<Value> attributes{};  // name, value, name, value, ...

  static Value Int(int64_t value) { return {.kind = Kind::kInt, .integer = value}; }
  static Value Float(double value) { return {.kind = Kind::kFloat, .real = value}; }
  static Value String(std::string text) { return {.kind = Kind::kString, .text = std::move(text)}; }
  static Value TensorNamed(std::string name) {
    return {.kind = Kind::kTensor, .text = std::move(name)};
  }
  static Value Dict() { return {.kind = Kind::kDict}; }

  bool is_dict() const { return kind == Kind::kDict || kind == Kind::kOrderedDict; }
  bool is_object() const { return kind == Kind::kCall || kind == Kind::kInstance; }

  // Appends an entry to a dict.
  Value& Add(Value key, Value value) {
    items.push_back(std::move(key));
    items.push_back(std::move(value));
    return *this;
  }
};

}  // namespace tensorhaul
