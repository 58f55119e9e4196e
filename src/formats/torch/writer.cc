#include "formats/torch/writer.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/dtypes.h"
#include "base/fail.h"
#include "formats/containers/pickle/writer.h"
#include "formats/torch/container.h"
#include "formats/torch/storage_classes.h"
#include "formats/torch/tensors.h"

namespace tensorhaul::formats::torch {
namespace {

using Kind = Value::Kind;
using pickle::Op;

class TreeWriter {
 public:
  TreeWriter(std::span<const TensorSpec> specs, const SpecIndex& index)
      : specs_(specs), index_(index) {}

  std::vector<zip::NewRecord> Records(const Value& tree) {
    Write(tree);
    std::vector<zip::NewRecord> records = {{"archive/data.pkl", out_.Finish()},
                                           {"archive/byteorder", "little"}};
    for (size_t key = 0; key < storages_.size(); ++key) {
      records.push_back({.name = fmt::format("archive/data/{}", key),
                         .tensor = storages_[key],
                         .tensor_bytes = specs_[storages_[key]].size_bytes});
    }
    records.push_back({"archive/version", "3\n"});
    return records;
  }

 private:
  static constexpr int64_t kUnfinished = -1;

  void Write(const Value& value) {
    enclosing_.push_back(kUnfinished);
    switch (value.kind) {
      case Kind::kNone:
        out_.None();
        break;
      case Kind::kBool:
        out_.Bool(value.integer != 0);
        break;
      case Kind::kInt:
        out_.Int(value.integer);
        break;
      case Kind::kBigInt:
        out_.BigInt(value.text);
        break;
      case Kind::kFloat:
        out_.Float(value.real);
        break;
      case Kind::kString:
        out_.String(value.text);
        break;
      case Kind::kBytes:
        out_.Bytes(value.text);
        break;
      case Kind::kGlobal:
        Global(value.text);
        break;
      case Kind::kTuple:
        Marked(value.items, Op::kTuple);
        break;
      case Kind::kList:
        Fill(out_.Emit(Op::kEmptyList), value.items, Op::kAppends);
        break;
      case Kind::kDict:
        Fill(out_.Emit(Op::kEmptyDict), value.items, Op::kSetItems);
        break;
      case Kind::kOrderedDict:
        Fill(EmptyOrderedDict(), value.items, Op::kSetItems);
        if (!value.attributes.empty()) Attributes(value).Emit(Op::kBuild);
        break;
      case Kind::kSet:
        out_.Global("builtins:set").Mark().Emit(Op::kEmptyList);
        Marked(value.items, Op::kAppends).Call();
        break;
      case Kind::kCall:
      case Kind::kInstance:
        Object(value);
        break;
      case Kind::kTensor:
        value.is_parameter ? Parameter(value) : Tensor(value);
        break;
      case Kind::kCycle:
        Cycle(value.integer);
        break;
    }
    enclosing_.pop_back();
  }

  void Global(const std::string& name) {
    if (name == kOmitted) {
      Fail(ErrorKind::kUnsupported, "",
           "objects that refer to each other were read only in part ({}), so they cannot be "
           "written; select the values beside them",
           kOmitted);
    }
    out_.Global(name);
  }

  pickle::Writer& Marked(const std::vector<Value>& items, Op op) {
    if (items.empty() && op != Op::kTuple) return out_;
    out_.Mark();
    for (const Value& item : items) Write(item);
    return out_.Emit(op);
  }

  // Fills the container that `out` has just written, to which its items may then refer.
  void Fill(pickle::Writer& out, const std::vector<Value>& items, Op op) {
    enclosing_.back() = out.Remember();
    Marked(items, op);
  }

  pickle::Writer& EmptyOrderedDict() {
    return out_.Global("collections:OrderedDict").Mark().Call();
  }

  pickle::Writer& Attributes(const Value& value) {
    out_.Emit(Op::kEmptyDict);
    return Marked(value.attributes, Op::kSetItems);
  }

  void Object(const Value& object) {
    Write(object.items[Value::kCallable]);
    Write(object.items[Value::kArguments]);
    enclosing_.back() =
        out_.Emit(object.kind == Kind::kCall ? Op::kReduce : Op::kNewObj).Remember();
    enclosing_.push_back(kUnfinished);
    Marked(object.items[Value::kAppended].items, Op::kAppends);
    Marked(object.items[Value::kEntries].items, Op::kSetItems);
    enclosing_.pop_back();
    if (object.items[Value::kState].kind == Kind::kNone) return;
    Write(object.items[Value::kState]);
    out_.Emit(Op::kBuild);
  }

  void Cycle(int64_t levels) {
    const int64_t at = std::ssize(enclosing_) - 1 - std::max<int64_t>(levels, 0);
    if (at < 0 || enclosing_[at] == kUnfinished) {
      Fail(ErrorKind::kUnsupported, "",
           "a value refers back to a tuple or a tensor, or to something that is not being saved");
    }
    out_.Recall(enclosing_[at]);
  }

  // Whether the two would be written alike.
  bool Same(const Value& a, const Value& b) const {
    const auto same = [&](const Value& x, const Value& y) { return Same(x, y); };
    return a.kind == b.kind && a.is_parameter == b.is_parameter &&
           a.requires_grad == b.requires_grad && a.integer == b.integer &&
           std::bit_cast<uint64_t>(a.real) == std::bit_cast<uint64_t>(b.real) &&
           (a.kind == Kind::kTensor ? index_.at(a.text) == index_.at(b.text) : a.text == b.text) &&
           std::ranges::equal(a.items, b.items, same) &&
           std::ranges::equal(a.attributes, b.attributes, same);
  }

  // Modules and optimizers know a parameter by its identity, so its uses must stay one object.
  void Parameter(const Value& parameter) {
    const std::pair key(index_.at(parameter.text), parameter.requires_grad);
    const auto known = parameters_.find(key);
    if (known != parameters_.end() && Same(*known->second.first, parameter)) {
      out_.Recall(known->second.second);
      return;
    }
    Tensor(parameter);
    parameters_.try_emplace(key, &parameter, out_.Remember());
  }

  void Tensor(const Value& tensor) {
    const size_t spec = index_.at(tensor.text);
    const DType dtype = specs_[spec].dtype;
    if (IsBitPacked(dtype)) {
      Fail(ErrorKind::kUnsupported, "", "torch has no dtype for tensor {}, which is {}",
           Quoted(tensor.text), DTypeName(dtype));
    }
    const auto* type = std::ranges::find(kStorageClasses, dtype, &StorageClass::dtype);
    const std::string_view typed = type != kStorageClasses.end() ? type->name : "";
    const std::string_view rebuild =
        typed.empty() ? "torch._utils:_rebuild_tensor_v3" : "torch._utils:_rebuild_tensor_v2";
    const bool has_state = !tensor.attributes.empty();
    const bool grad = tensor.requires_grad && (IsFloating(dtype) || IsComplex(dtype));
    if (tensor.is_parameter) {
      out_.Global(has_state ? "torch._utils:_rebuild_parameter_with_state"
                            : "torch._utils:_rebuild_parameter");
      out_.Mark().Global(rebuild);
      ViewArguments(spec, typed, false).Emit(Op::kReduce).Bool(grad);
      EmptyOrderedDict();
    } else if (has_state) {
      out_.Global("torch._tensor:_rebuild_from_type_v2")
          .Mark()
          .Global(rebuild)
          .Global("torch:Tensor");
      ViewArguments(spec, typed, grad);
    } else {
      out_.Global(rebuild);
      ViewArguments(spec, typed, grad).Emit(Op::kReduce);
      return;
    }
    if (has_state) Attributes(tensor);
    out_.Call();
  }

  // `typed` is the storage class, or empty for a dtype that has none.
  pickle::Writer& ViewArguments(size_t index, std::string_view typed, bool requires_grad) {
    const TensorSpec& spec = specs_[index];
    const auto [key, is_new] = keys_.emplace(index, storages_.size());
    if (is_new) storages_.push_back(index);
    out_.Mark().Mark().String("storage");
    out_.Global(typed.empty() ? "torch.storage:UntypedStorage" : fmt::format("torch:{}", typed));
    out_.String(std::to_string(key->second)).String("cpu");
    out_.Int(typed.empty() ? spec.size_bytes : ElementCount(spec.shape))
        .Tuple()
        .Emit(Op::kBinPersId);
    out_.Int(0).Ints(spec.shape).Ints(RowMajorStrides(spec.shape)).Bool(requires_grad);
    EmptyOrderedDict();
    if (typed.empty()) out_.Global(fmt::format("torch:{}", DTypeName(spec.dtype)));
    return out_.Tuple();
  }

  std::span<const TensorSpec> specs_;
  const SpecIndex& index_;
  pickle::Writer out_;
  std::vector<size_t> storages_;             // The spec of each storage key.
  std::unordered_map<size_t, size_t> keys_;  // The reverse.
  std::vector<int64_t> enclosing_;           // The memo number of each value being written.
  // By spec and requires_grad: the first such parameter, and its memo number.
  std::map<std::pair<size_t, bool>, std::pair<const Value*, int64_t>> parameters_;
};

bool PassesWeightsOnly(std::string_view name) {
  constexpr auto kAllowed = std::to_array<std::string_view>(
      {"builtins:bytearray", "builtins:complex", "builtins:set", "collections:Counter",
       "collections:OrderedDict", "torch:Size", "torch:device", "torch.serialization:_get_layout"});
  return std::ranges::count(kAllowed, name) > 0 ||
         (name.starts_with("torch:") && DTypeFromName(name.substr(6)));
}

void CollectGlobals(const Value& value, std::set<std::string>& names) {
  if (value.kind == Kind::kGlobal && !PassesWeightsOnly(value.text)) names.insert(value.text);
  for (const Value& item : value.items) CollectGlobals(item, names);
  for (const Value& item : value.attributes) CollectGlobals(item, names);
}

}  // namespace

std::vector<zip::NewRecord> ArchiveRecords(const Value& tree, std::span<const TensorSpec> specs,
                                           const SpecIndex& index) {
  return TreeWriter(specs, index).Records(tree);
}

std::string PickleOf(const Value& tree) {
  std::vector<zip::NewRecord> records = ArchiveRecords(tree, {}, {});
  const auto is_pickle = [](const zip::NewRecord& one) { return one.name.ends_with("/data.pkl"); };
  return std::move(std::ranges::find_if(records, is_pickle)->text);
}

Layout LayOutFile(const Value& tree, std::span<const TensorSpec> specs, const SpecIndex& index,
                  const std::map<std::string, std::string>& metadata) {
  std::vector<zip::NewRecord> records = ArchiveRecords(tree, specs, index);
  Json object = Json::Object();
  for (const auto& [key, value] : metadata) object.Append(Json::String(value), key);
  if (!metadata.empty())
    records.push_back({fmt::format("archive/{}", kMetadataRecord), object.Dump()});
  zip::FileWriter file;
  file.AddArchive(std::move(records));
  return {file.Finish("")};
}

std::vector<std::string> GlobalsBeyondWeightsOnly(const Value& tree) {
  std::set<std::string> names;
  CollectGlobals(tree, names);
  return {names.begin(), names.end()};
}

}  // namespace tensorhaul::formats::torch
