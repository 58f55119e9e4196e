// A Value crosses as the description that tensorhaul._pickled.values documents.
#include "tensorhaul/tree.h"

#include <algorithm>

#include "common.h"

namespace tensorhaul::binding {
namespace {

using Kind = Value::Kind;

constexpr auto kNodeKinds = std::to_array<std::pair<Kind, std::string_view>>({
    {Kind::kList, "list"},
    {Kind::kTuple, "tuple"},
    {Kind::kSet, "set"},
    {Kind::kDict, "dict"},
    {Kind::kOrderedDict, "ordered_dict"},
    {Kind::kTensor, "tensor"},
    {Kind::kGlobal, "global"},
    {Kind::kCall, "call"},
    {Kind::kInstance, "instance"},
    {Kind::kCycle, "cycle"},
});

// As pickle does, lets lone surrogates through. What is still no UTF-8 is taken as Latin-1.
nb::object Decode(const std::string& text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass");
  if (decoded == nullptr) {
    PyErr_Clear();
    decoded = PyUnicode_DecodeLatin1(text.data(), std::ssize(text), nullptr);
  }
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal(decoded);
}

std::string TextOf(nb::handle bytes) { return std::string(AsText(nb::cast<nb::bytes>(bytes))); }

nb::object DescribeAll(const std::vector<Value>& values, const nb::dict& made) {
  // The one empty tuple costs the garbage collector nothing.
  if (values.empty()) return nb::tuple();
  nb::list described;
  for (const Value& value : values) described.append(Describe(value, made));
  return described;
}

std::vector<Value> ValuesOf(nb::handle described) {
  std::vector<Value> values;
  for (const nb::handle item : described) values.push_back(ValueOf(item));
  return values;
}

Value IntegerOf(nb::handle number) {
  if (int64_t small = 0; nb::try_cast(number, small)) return Value::Int(small);
  const auto size = (nb::cast<int64_t>(number.attr("bit_length")()) / 8) + 1;
  return {.kind = Kind::kBigInt,
          .text = TextOf(number.attr("to_bytes")(size, "little", "signed"_a = true))};
}

}  // namespace

nb::object Describe(const Value& value, const nb::dict& made) {
  switch (value.kind) {
    case Kind::kNone:
      return nb::none();
    case Kind::kBool:
      return nb::bool_(value.integer != 0);
    case Kind::kInt:
      return nb::int_(value.integer);
    case Kind::kBigInt:
      return nb::int_(0).attr("from_bytes")(AsBytes(value.text), "little", "signed"_a = true);
    case Kind::kFloat:
      return nb::float_(value.real);
    case Kind::kString:
      return Decode(value.text);
    case Kind::kBytes:
      return AsBytes(value.text);
    case Kind::kTensor:
      if (value.is_parameter || value.requires_grad || !value.attributes.empty()) break;
      if (PyObject* tensor = PyDict_GetItem(made.ptr(), Decode(value.text).ptr())) {
        return nb::borrow(tensor);
      }
      break;
    default:
      break;
  }
  const auto* kind = std::ranges::find(kNodeKinds, value.kind, [](auto& row) { return row.first; });
  return nb::make_tuple(kind->second, DescribeAll(value.items, made), Decode(value.text),
                        DescribeAll(value.attributes, made), value.integer, value.is_parameter,
                        value.requires_grad);
}

Value ValueOf(nb::handle described) {
  if (described.is_none()) return {};
  if (nb::isinstance<nb::bool_>(described)) {
    return {.kind = Kind::kBool, .integer = nb::cast<bool>(described) ? 1 : 0};
  }
  if (nb::isinstance<nb::int_>(described)) return IntegerOf(described);
  if (nb::isinstance<nb::float_>(described)) return Value::Float(nb::cast<double>(described));
  if (nb::isinstance<nb::bytes>(described))
    return {.kind = Kind::kBytes, .text = TextOf(described)};
  if (nb::isinstance<nb::str>(described)) {
    return Value::String(TextOf(described.attr("encode")("utf-8", "surrogatepass")));
  }
  const auto name = nb::cast<std::string>(described[0]);
  const auto* kind = std::ranges::find(kNodeKinds, name, [](auto& row) { return row.second; });
  if (kind == kNodeKinds.end()) throw Error(ErrorKind::kInvalidArgument, "", "no kind " + name);
  return {.kind = kind->first,
          .is_parameter = nb::cast<bool>(described[5]),
          .requires_grad = nb::cast<bool>(described[6]),
          .integer = nb::cast<int64_t>(described[4]),
          .text = nb::cast<std::string>(described[2]),
          .items = ValuesOf(described[1]),
          .attributes = ValuesOf(described[3])};
}

void BindTree(nb::module_& module) {
  nb::class_<Alias>(module, "Alias")
      .def_ro("base", &Alias::base)
      .def_ro("offset", &Alias::offset)
      .def_ro("strides", &Alias::strides);
  module.def(
      "tree_of",
      [](const Checkpoint& checkpoint, const nb::dict& made) {
        return Describe(TreeOf(checkpoint), made);
      },
      "checkpoint"_a, "made"_a);
  module.def(
      "aliases_of",
      [](const Checkpoint& checkpoint, std::optional<int> threads) {
        return AliasesOf(checkpoint, MakeJob(threads));
      },
      "checkpoint"_a, "threads"_a.none(), Released());
}

}  // namespace tensorhaul::binding
