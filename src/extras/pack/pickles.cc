#include "extras/pack/pickles.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "extras/pack/wire.h"
#include "formats/containers/pickle/reader.h"
#include "formats/torch/reader.h"
#include "io/source.h"
#include "tensorhaul/internal/pack.h"

namespace tensorhaul::pack {
namespace {

using pickle::Node;
using Kind = Node::Kind;

// Nothing if the pickle is damaged, or uses more than our reader knows.
std::optional<pickle::Document> TryParse(Bytes bytes) {
  try {
    return pickle::Document::Parse(AsText(bytes), "");
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool IsFromNumPy(const Node& node, std::string_view name) {
  const std::string_view maker = node.maker();
  return (maker.starts_with("numpy:") || maker.starts_with("numpy.")) && node.maker_name() == name;
}

// What np.dtype() takes for a pickled dtype without fields or objects; else empty.
std::string DTypeString(const Node& dtype) {
  if (!IsFromNumPy(dtype, "dtype") || dtype.state == nullptr) return "";
  const Node& code = dtype.arguments().at(0);
  const Node& state = *dtype.state;
  const std::string_view order = state.at(1).AsString().value_or("");
  if (state.at(2).kind != Kind::kNone || state.at(3).kind != Kind::kNone) return "";
  constexpr std::string_view kMlDTypes = "ml_dtypes:";
  if (code.kind == Kind::kGlobal && code.text.starts_with(kMlDTypes) && order != ">") {
    return std::string(code.text.substr(kMlDTypes.size()));
  }
  if (code.kind != Kind::kString || code.text.find_first_of("biufcSUVMm") != 0) return "";
  std::string text = fmt::format("{}{}", order, code.text);
  // Times end their state with (metadata, (unit, multiple, 1, 1)).
  const Node& unit = state.at(8).at(1);
  if (unit.at(0).kind == Kind::kBytes && unit.at(0).text != "generic") {
    text += fmt::format("[{}{}]", unit.at(1).AsInt().value_or(1), unit.at(0).text);
  }
  return text;
}

std::optional<Array> MakeArray(ArrayKind kind, const Node& dtype, const std::optional<Dims>& shape,
                               const Node& data, Bytes pickle) {
  std::string name = DTypeString(dtype);
  const Bytes bytes = io::AsBytes(data.text);
  // Old protocols spell bytes as text, which the document decodes into memory of its own.
  const bool in_place = bytes.empty() || (std::less_equal<>()(pickle.data(), bytes.data()) &&
                                          std::less<>()(bytes.data(), &pickle.back()));
  const bool is_bytes = data.kind == Kind::kBytes || data.kind == Kind::kByteArray;
  if (name.empty() || !IsUtf8(name) || !shape || !is_bytes || !in_place) return std::nullopt;
  return Array{kind, std::move(name), *shape, bytes.empty() ? pickle.first(0) : bytes};
}

std::string_view BuiltInName(Kind kind) {
  switch (kind) {
    case Kind::kInt:
    case Kind::kBigInt:
      return "int";
    case Kind::kString:
      return "str";
    case Kind::kTuple:
      return "tuple";
    case Kind::kList:
      return "list";
    case Kind::kSet:
    case Kind::kFrozenSet:
      return "set";
    case Kind::kDict:
    case Kind::kOrderedDict:
      return "dict";
    default:
      return "object";
  }
}

}  // namespace

std::optional<Array> FindNumPyValue(Bytes pickle) {
  constexpr size_t kFirstGlobalWithin = 32;
  if (AsText(pickle).substr(0, kFirstGlobalWithin).find("numpy") == std::string_view::npos) {
    return std::nullopt;
  }
  const auto document = TryParse(pickle);
  if (!document || !document->root().is_object()) return std::nullopt;
  const Node& root = document->root();
  const Node& arguments = root.arguments();
  if (IsFromNumPy(root, "scalar")) {
    return MakeArray(ArrayKind::kNumPyScalar, arguments.at(0), Dims{}, arguments.at(1), pickle);
  }
  if (IsFromNumPy(root, "_frombuffer") && arguments.at(3).AsString() == "C") {
    return MakeArray(ArrayKind::kNumPy, arguments.at(1), arguments.at(2).AsDims(), arguments.at(0),
                     pickle);
  }
  // Its state is (version, shape, dtype, is column-major, bytes).
  if (IsFromNumPy(root, "_reconstruct") && arguments.at(0).text == "numpy:ndarray" &&
      root.state != nullptr && root.state->at(3).integer == 0) {
    const Node& state = *root.state;
    return MakeArray(ArrayKind::kNumPy, state.at(2), state.at(1).AsDims(), state.at(4), pickle);
  }
  return std::nullopt;
}

std::string Pickle::TypeName() const {
  const auto document = TryParse(bytes);
  if (!document) return callable ? "callable" : "object";
  const Node& root = document->root();
  std::string name(root.kind == Kind::kGlobal ? root.text : root.maker());
  if (name.empty()) return std::string(BuiltInName(root.kind));
  if (name.starts_with("cloudpickle")) return "callable";
  // Helpers such as copyreg._reconstructor are told the class.
  if (root.kind == Kind::kCall && root.maker_name().starts_with('_')) {
    const auto& arguments = root.arguments().items;
    const auto type = std::ranges::find_if(arguments, [](const Node* argument) {
      return argument->kind == Kind::kGlobal && argument->text.find(":_") == std::string_view::npos;
    });
    if (type != arguments.end()) name = (*type)->text;
  }
  std::ranges::replace(name, ':', '.');
  constexpr size_t kLongest = 200;
  return Printable(name.substr(0, kLongest));
}

}  // namespace tensorhaul::pack

std::optional<tensorhaul::Value> tensorhaul::internal::InertValueOf(const pack::Pickle& pickle) {
  try {
    return formats::torch::ReadPickle(pack::AsText(pickle.bytes), "");
  } catch (const Error&) {
    return std::nullopt;
  }
}
