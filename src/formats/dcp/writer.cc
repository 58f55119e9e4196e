#include "formats/dcp/writer.h"

#include <algorithm>
#include <deque>
#include <unordered_set>

#include "base/fail.h"
#include "catalog/value_tree.h"
#include "formats/containers/pickle/writer.h"

namespace tensorhaul::formats::dcp {
namespace {

using Kind = Value::Kind;
using pickle::Op;

struct Place {
  size_t file = 0;
  int64_t offset = 0;
  int64_t length = 0;
};

// One entry of the flattened tree.
struct WrittenItem {
  std::string name;
  std::vector<Value> path;  // Strings for dict keys, integers for list indices.
  const Value* value;
  const TensorSpec* spec = nullptr;  // Null for a bytes item.
  Place place{};

  Value written() const {
    return value->kind == Kind::kTensor ? Value::TensorNamed(value->text) : *value;
  }
};

// torch enters a list only if a tensor or a dict lies in it, or in its lists.
bool IsEntered(const Value& value) {
  if (const auto* entries = EntriesOf(value)) return !entries->empty();
  return value.kind == Kind::kList && std::ranges::any_of(value.items, [](const Value& item) {
           return item.kind == Kind::kTensor || EntriesOf(item) != nullptr || IsEntered(item);
         });
}

class Flattener {
 public:
  // The items point into `tree`, and into this object.
  std::vector<WrittenItem> Run(const Value& tree, std::span<const TensorSpec> specs,
                               std::vector<std::string>& warnings) {
    if (EntriesOf(tree) != nullptr || tree.kind == Kind::kList || tree.kind == Kind::kTuple) {
      Enter(tree, "");
    } else {
      Visit(tree, "", Value::String(tree.kind == Kind::kTensor ? tree.text : "value"));
    }
    AddAttributes(specs);
    if (!respelled_.empty()) {
      warnings.push_back("DCP holds only string keys, so the keys of these dicts become strings: " +
                         QuotedList(respelled_));
    }
    return std::move(items_);
  }

 private:
  // DCP has no place for the attributes of a tensor or a dict, so tensors there get their own keys.
  void AddAttributes(std::span<const TensorSpec> specs) {
    std::unordered_set<std::string> placed;
    for (const WrittenItem& item : items_) {
      Value written = item.written();
      VisitTensors(written, "", [&](Value& tensor, const auto&) { placed.insert(tensor.text); });
    }
    for (const TensorSpec& spec : specs) {
      if (placed.contains(spec.name)) continue;
      Visit(attributes_.emplace_back(Value::TensorNamed(spec.name)), "", Value::String(spec.name));
    }
  }

  void CheckKeys(const std::vector<Value>& entries, const std::string& dict) {
    bool all_strings = true;
    for (size_t i = 0; i < entries.size(); i += 2) {
      if (!HasSpelling(entries[i])) {
        Fail(ErrorKind::kUnsupported, "",
             "DCP cannot hold key #{} of {}, which is no string, plain number, Boolean or None",
             i / 2, Quoted(dict));
      }
      all_strings = all_strings && entries[i].kind == Kind::kString;
    }
    if (!all_strings) respelled_.push_back(dict);
  }

  void Enter(const Value& value, const std::string& name) {
    if (const auto* entries = EntriesOf(value)) {
      CheckKeys(*entries, path_.empty() ? "the saved object" : name);
      for (size_t i = 0; i < entries->size(); i += 2) {
        Visit((*entries)[i + 1], name, Value::String(KeyName((*entries)[i], i / 2)));
      }
      return;
    }
    for (int64_t i = 0; i < std::ssize(value.items); ++i) {
      Visit(value.items[i], name, path_.empty() ? Value::String(std::to_string(i)) : Value::Int(i));
    }
  }

  void Visit(const Value& value, const std::string& parent, Value key) {
    const std::string name = (path_.empty() ? "" : parent + ".") + KeyName(key, 0);
    path_.push_back(std::move(key));
    if (IsEntered(value)) {
      Enter(value, name);
    } else if (names_.insert(name).second) {
      items_.push_back({name, path_, &value});
    } else {
      Fail(ErrorKind::kUnsupported, "", "two values have the path {}, which DCP cannot tell apart",
           Quoted(name));
    }
    path_.pop_back();
  }

  std::vector<WrittenItem> items_;
  std::deque<Value> attributes_;
  std::vector<Value> path_;
  std::unordered_set<std::string> names_;
  std::vector<std::string> respelled_;  // The dicts with keys that are no strings.
};

std::string DataFileName(size_t number) { return fmt::format("__0_{}.distcp", number); }

class MetadataWriter {
 public:
  std::string Run(const std::vector<WrittenItem>& items,
                  const std::map<std::string, std::string>& metadata) {
    Begin("metadata:Metadata").String("state_dict_metadata").Emit(Op::kEmptyDict).Mark();
    for (const WrittenItem& item : items) Description(item);
    out_.Emit(Op::kSetItems).String("planner_data").Emit(Op::kEmptyDict).Mark();
    for (const WrittenItem& item : items) {
      out_.String(item.name).Mark();
      for (const Value& key : item.path) {
        key.kind == Kind::kInt ? out_.Int(key.integer) : out_.String(key.text);
      }
      out_.Tuple();
    }
    out_.Emit(Op::kSetItems).String("storage_data").Emit(Op::kEmptyDict).Mark();
    for (const WrittenItem& item : items) Location(item);
    out_.Emit(Op::kSetItems).String("storage_meta").None().String("version").String("1.0.0");
    if (!metadata.empty()) {
      out_.String("tensorhaul_metadata").Emit(Op::kEmptyDict).Mark();
      for (const auto& [key, value] : metadata) out_.String(key).String(value);
      out_.Emit(Op::kSetItems);
    }
    return End().Finish();
  }

 private:
  pickle::Writer& Class(std::string_view name) {
    if (const auto known = classes_.find(name); known != classes_.end()) {
      return out_.Recall(known->second);
    }
    classes_[name] = out_.Global(fmt::format("torch.distributed.checkpoint.{}", name)).Remember();
    return out_;
  }
  pickle::Writer& New(std::string_view name) {
    return Class(name).Mark().Tuple().Emit(Op::kNewObj);
  }
  // An instance's attributes go between these two, each as a name and a value.
  pickle::Writer& Begin(std::string_view name) { return New(name).Emit(Op::kEmptyDict).Mark(); }
  pickle::Writer& End() { return out_.Emit(Op::kSetItems).Emit(Op::kBuild); }

  void SizeField(std::string_view name, const Dims& dims) {
    out_.String(name).Global("torch:Size").Mark().Ints(dims).Call();
  }

  void Description(const WrittenItem& item) {
    out_.String(item.name);
    if (item.spec == nullptr) {
      New("metadata:BytesStorageMetadata");
      return;
    }
    Begin("metadata:TensorStorageMetadata").String("properties");
    New("metadata:TensorProperties").Mark();
    out_.Global(fmt::format("torch:{}", DTypeName(item.spec->dtype)));
    out_.Global("torch.serialization:_get_layout")
        .Mark()
        .String("torch.strided")
        .Call()
        .Bool(false);
    Class("metadata:_MEM_FORMAT_ENCODING")
        .Mark()
        .Int(0)
        .Call()
        .Bool(false)
        .Tuple()
        .Emit(Op::kBuild);
    SizeField("size", item.spec->shape);
    out_.String("chunks").Emit(Op::kEmptyList);
    Begin("metadata:ChunkStorageMetadata");
    SizeField("offsets", Dims(item.spec->shape.size(), 0));
    SizeField("sizes", item.spec->shape);
    End().Emit(Op::kAppend);
    End();
  }

  void Location(const WrittenItem& item) {
    Begin("metadata:MetadataIndex").String("fqn").String(item.name).String("index").None();
    if (item.spec != nullptr) SizeField("offset", Dims(item.spec->shape.size(), 0));
    End();
    Begin("filesystem:_StorageInfo").String("relative_path").String(DataFileName(item.place.file));
    out_.String("offset").Int(item.place.offset).String("length").Int(item.place.length);
    End();
  }

  pickle::Writer out_;
  std::unordered_map<std::string_view, int64_t> classes_;
};

}  // namespace

Layout LayOutFolder(const Value& tree, std::span<const TensorSpec> specs,
                    const torch::SpecIndex& index,
                    const std::map<std::string, std::string>& metadata, int64_t max_file_size,
                    std::vector<std::string>& warnings) {
  Flattener flattener;
  std::vector<WrittenItem> items = flattener.Run(tree, specs, warnings);
  Layout layout;
  zip::FileWriter file;
  std::unordered_map<const TensorSpec*, Place> written;  // Tied tensors share an item.
  for (WrittenItem& item : items) {
    if (item.value->kind == Kind::kTensor) item.spec = &specs[index.at(item.value->text)];
    if (const auto tied = written.find(item.spec); tied != written.end()) {
      item.place = tied->second;
      continue;
    }
    if (item.spec != nullptr && file.size() > 0 &&
        file.size() + item.spec->size_bytes > max_file_size) {
      layout.push_back(std::exchange(file, {}).Finish(DataFileName(layout.size())));
    }
    const int64_t start = file.size();
    file.AddArchive(torch::ArchiveRecords(item.written(), specs, index));
    item.place = {layout.size(), start, file.size() - start};
    if (item.spec != nullptr) written[item.spec] = item.place;
  }
  layout.push_back(file.Finish(DataFileName(layout.size())));
  layout.push_back(FileLayout::OfText(".metadata", MetadataWriter().Run(items, metadata)));
  return layout;
}

}  // namespace tensorhaul::formats::dcp
