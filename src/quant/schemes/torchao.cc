#include "quant/schemes/torchao.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "quant/companions.h"

namespace tensorhaul::quant {
namespace {

// torchao lists the names of all of a file's tensors under this key, and describes each under its
// name.
constexpr const char* kNamesKey = "tensor_names";

bool IsDescription(std::string_view text) {
  return text.starts_with('{') && text.find(R"("_type")") != std::string_view::npos;
}

bool DescribesSubclass(std::string_view text) {
  return IsDescription(text) && text.find(R"("_tensor_data_names")") != std::string_view::npos;
}

// A value of an enum or a dtype, or the argument that an object was made from.
Json Untagged(const Json& value) {
  if (!value.is_object()) return value;
  const Json& data = value["_data"];
  return data.is_array() && data.members().size() == 1 ? data.members()[0].value : data;
}

// Null if the tensor is not there.
StoredPtr FindInside(const std::string& name, std::string_view inside,
                     const RecogniserInput& input) {
  const size_t leaf = name.rfind('.') + 1;
  const std::string flattened = fmt::format("{}_{}_", name.substr(0, leaf), name.substr(leaf));
  if (StoredPtr tensor = input.Find(flattened, inside)) return tensor;
  if (StoredPtr tensor = input.Find(name + std::string(kInsideWrapper), inside)) return tensor;
  // The file holds nothing else.
  return name == "tensor" ? input.Find(kInsideWrapper.substr(1), inside) : nullptr;
}

// Reads one subclass, from the outside in.
class SubclassReader {
 public:
  SubclassReader(const Subclass& subclass, const RecogniserInput& input)
      : subclass_(subclass), input_(input), at_(&subclass.description) {}

  Weight Run() {
    for (const Json::Member& listed : subclass_.description["_tensor_data_names"].members()) {
      Require(listed.value.AsString().value_or(""));
    }
    auto dtype = DTypeFromName(Word(Untagged(Attribute("dtype"))));
    // It quantizes the activations as they come, and leaves the weight to the tensor inside.
    if (type() == "LinearActivationQuantizedTensor") Enter("original_weight_tensor");
    Encoding weight = Describe();
    if (!dtype || !IsWideFloat(*dtype)) dtype = weight.scales->dtype;
    if (rounds_ && IsScaleType(*dtype)) weight.rounding = *dtype;
    const std::string scheme = fmt::format("torchao {} {}", codes_, NameOfBlock(weight));
    Weight result = MakeWeight(subclass_.name, scheme, std::move(weight));
    result.dtype = dtype;
    result.stored.resize(1);
    for (const auto& [name, tensor] : subclass_.tensors) {
      if (tensor != result.stored[0]) result.stored.push_back(tensor);
      if (std::ranges::count(used_, name) == 0 && !name.starts_with("act_quant_")) {
        Refuse("with the tensor " + Quoted(name));
      }
    }
    return result;
  }

 private:
  std::string_view type() const { return (*at_)["_type"].AsString().value_or(""); }
  const Json& Attribute(std::string_view name) const { return (*at_)["_data"][name]; }
  const std::string& file() const { return input_.FileOf(*subclass_.tensors.begin()->second); }

  void Enter(std::string_view name) {
    at_ = &Attribute(name);
    prefix_.append(name).append(kInsideWrapper);
  }

  [[noreturn]] void Refuse(const std::string& detail = "") const {
    FailUnsupported(file(), fmt::format("tensor {} is quantized as the tensor subclass {}{}{}",
                                        Quoted(subclass_.name), Quoted(type()),
                                        detail.empty() ? "" : " ", detail));
  }

  const StoredPtr& Require(std::string_view name) const {
    const auto found = subclass_.tensors.find(prefix_ + std::string(name));
    if (found != subclass_.tensors.end()) return found->second;
    Fail(ErrorKind::kCorrupt, file(), "tensor {} is a {}, but its {} is missing; {}",
         Quoted(subclass_.name), Printable(type()), Quoted(name), kAsStored);
  }

  StoredPtr Take(std::string_view name) {
    used_.push_back(prefix_ + std::string(name));
    return Require(name);
  }

  StoredPtr TakeIfThere(std::string_view name) {
    return subclass_.tensors.contains(prefix_ + std::string(name)) ? Take(name) : nullptr;
  }

  Dims ReadBlock() const {
    Dims block;
    const Json sizes = Untagged(Attribute("block_size"));
    for (const Json::Member& size : sizes.members()) {
      block.push_back(size.value.AsInt().value_or(0));
    }
    return block;
  }

  Encoding Describe() {
    const Dims block = ReadBlock();
    if (type() == "Float8Tensor") return Bytes(Take("qdata"), true, block);
    if (type() == "Int8Tensor") return Bytes(Take("qdata"), false, block);
    if (type() == "IntxUnpackedToInt8Tensor") {
      rounds_ = true;
      return Bytes(Take("qdata"), false, block);
    }
    if (type() == "Int4Tensor") return Int4(block);
    if (type() != "AffineQuantizedTensor") Refuse();
    // The class of earlier releases. A zero point of the second domain is a bias.
    if (Untagged(Attribute("zero_point_domain")).AsInt() == 2) Refuse("with float zero points");
    Enter("tensor_impl");
    if (type() == "PlainAQTTensorImpl") return Bytes(Take("int_data"), false, block);
    if (type() != "Float8AQTTensorImpl") Refuse();
    if (Attribute("transposed").AsBool() == true) Refuse("and transposed");
    return Bytes(Take("float8_data"), true, block);
  }

  void SetBlock(Encoding& weight, const Dims& block) const {
    if (block.empty() || block.size() != weight.shape.size() || std::ranges::min(block) < 1) {
      Fail(ErrorKind::kCorrupt, file(), "tensor {} has shape {}, but the block_size {}; {}",
           Quoted(subclass_.name), FormatDims(weight.shape), FormatDims(block), kAsStored);
    }
    weight.block = WholeBlock(weight.shape);
    for (size_t d = 0; d < block.size(); ++d) weight.block[d] = std::min(weight.block[d], block[d]);
  }

  // The classes differ in which dimensions of size one they keep.
  void ExpectGrid(const Encoding& weight, const StoredTensor& tensor) const {
    Dims grid = weight.grid();
    Dims shape = tensor.shape;
    std::erase(grid, 1);
    std::erase(shape, 1);
    if (grid == shape && !IsComplex(tensor.dtype) && !IsBitPacked(tensor.dtype) &&
        tensor.dtype != DType::kF4x2)
      return;
    input_.FailMisfit(tensor, "numbers of shape " + FormatDims(weight.grid()));
  }

  Encoding Bytes(const StoredPtr& codes, bool floats, const Dims& block) {
    if (floats ? !IsFp8(codes->dtype) : codes->dtype != DType::kI8) {
      Refuse(fmt::format("with {} codes", DTypeName(codes->dtype)));
    }
    codes_ = floats ? "fp8" : "int8";
    Encoding weight{.shape = codes->shape, .codes = {codes}, .scales = Take("scale")};
    if (!floats) weight.zeros = TakeIfThere("zero_point");
    SetBlock(weight, block);
    input_.Expect(*weight.scales, weight.scales->shape);
    ExpectGrid(weight, *weight.scales);
    if (weight.zeros.tensor) ExpectGrid(weight, *weight.zeros.tensor);
    return weight;
  }

  // Its scales are stored as [groups, rows], and so are its zero points, which are biases.
  Encoding Int4(const Dims& block) {
    const StoredPtr codes = Take("qdata");
    if ((codes->dtype != DType::kI8 && codes->dtype != DType::kU8) || codes->shape.size() < 2) {
      input_.FailMisfit(*codes, "a matrix of bytes");
    }
    codes_ = "int4";
    Encoding weight{.shape = input_.Unpacked(*codes, codes->shape.size() - 1, 2),
                    .codes = {codes, PackedInts::Packing::kAlongRows, {.bits = 4, .offset = 8}},
                    .formula = Encoding::Formula::kAddBias};
    weight.codes.signed_nibbles = true;
    SetBlock(weight, block);
    Dims stored = weight.grid();
    std::swap(stored.end()[-1], stored.end()[-2]);
    const auto turned = [&](const StoredPtr& tensor) {
      input_.Expect(*tensor, stored);
      return Transposed(tensor);
    };
    weight.scales = turned(Take("scale"));
    weight.zeros = turned(Take("zero_point"));
    return weight;
  }

  static std::string NameOfBlock(const Encoding& weight) {
    const Dims grid = weight.grid();
    if (ElementCount(grid) == 1) return BlockName(kPerTensor);
    const int64_t rows = grid.size() > 1 ? weight.block.end()[-2] : 1;
    return BlockName({rows, rows == 1 && grid.back() == 1 ? kWhole : weight.block.back()});
  }

  const Subclass& subclass_;
  const RecogniserInput& input_;
  const Json* at_;      // The innermost subclass so far.
  std::string prefix_;  // Of its tensors' names.
  std::vector<std::string> used_;
  std::string_view codes_;
  bool rounds_ = false;  // Its reader gives only its own dtype.
};

}  // namespace

std::vector<Subclass> FindSubclasses(const RecogniserInput& input) {
  std::vector<Subclass> subclasses;
  for (const auto& [name, text] : input.catalog().metadata) {
    if (!DescribesSubclass(text)) continue;
    Subclass subclass{name, Json::Parse(text, fmt::format("{} (its metadata for {})",
                                                          input.catalog().path, Quoted(name)))};
    if (Word(subclass.description["_type"]).starts_with("optimstate")) continue;
    bool scaled = std::ranges::any_of(subclass.description["_data"].members(), IsLikeScale,
                                      &Json::Member::key);
    for (const Json::Member& listed : subclass.description["_tensor_data_names"].members()) {
      const std::string_view inside = listed.value.AsString().value_or("");
      const StoredPtr tensor = FindInside(name, inside, input);
      if (tensor) subclass.tensors.emplace(inside, tensor);
      scaled = scaled || IsLikeScale(inside);
    }
    if (scaled && !subclass.tensors.empty()) subclasses.push_back(std::move(subclass));
  }
  return subclasses;
}

Weight RecogniseTorchao(const Subclass& subclass, const RecogniserInput& input) {
  return SubclassReader(subclass, input).Run();
}

void RenameWeightNotes(std::map<std::string, std::string>& metadata,
                       const std::function<std::string(const std::string&)>& rename) {
  std::map<std::string, std::string> renamed;
  Json names = Json::Array();
  for (auto note = metadata.begin(); note != metadata.end();) {
    auto weight = WithoutSuffix(note->first, kFormatNote);
    if (!weight) weight = WithoutSuffix(note->first, kScaleNote);
    if (weight && weight->ends_with(".weight")) {
      renamed[rename(std::string(*weight)) + note->first.substr(weight->size())] = note->second;
    } else if (IsDescription(note->second)) {
      renamed[rename(note->first)] = note->second;
      names.Append(Json::String(rename(note->first)));
    } else {
      ++note;
      continue;
    }
    note = metadata.erase(note);
  }
  if (!names.members().empty() && metadata.contains(kNamesKey)) metadata[kNamesKey] = names.Dump();
  metadata.merge(renamed);
}

void EraseWeightNotes(std::map<std::string, std::string>& metadata) {
  metadata.erase(kComfyMetadataKey);
  const auto is_subclass = [](const auto& note) { return DescribesSubclass(note.second); };
  if (std::ranges::none_of(metadata, is_subclass)) return;
  std::erase_if(metadata, [](const auto& note) { return IsDescription(note.second); });
  metadata.erase(kNamesKey);
}

}  // namespace tensorhaul::quant
