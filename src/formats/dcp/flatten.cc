#include "formats/dcp/flatten.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "catalog/value_tree.h"

namespace tensorhaul::formats::dcp {
namespace {

using Kind = Value::Kind;

// torch enters a list only if a tensor or a dict lies in it, or in its lists.
bool IsEntered(const Value& value) {
  if (const auto* entries = EntriesOf(value)) return !entries->empty();
  return value.kind == Kind::kList && std::ranges::any_of(value.items, [](const Value& item) {
           return item.kind == Kind::kTensor || EntriesOf(item) != nullptr || IsEntered(item);
         });
}

std::string_view TypeName(const Value& key) {
  if (key.kind == Kind::kNone) return "NoneType";
  if (key.kind == Kind::kBool) return "bool";
  return key.kind == Kind::kFloat ? "float" : "int";
}

class Flattener {
 public:
  FlatTree Run(const Value& tree, const std::vector<std::string>& tensors) {
    if (EntriesOf(tree) != nullptr || tree.kind == Kind::kList || tree.kind == Kind::kTuple) {
      Enter(tree, "");
    } else {
      Visit(tree, "", Value::String(tree.kind == Kind::kTensor ? tree.text : "value"));
    }
    std::unordered_set<std::string> placed;
    for (FlatItem& item : flat_.items) {
      VisitTensors(item.value, "", [&](Value& tensor, const auto&) {
        placed.insert(tensor.text);
        NoteType(tensor);
      });
    }
    for (const std::string& name : tensors) {
      if (!placed.contains(name)) Visit(Value::TensorNamed(name), "", Value::String(name));
    }
    return std::move(flat_);
  }

 private:
  std::string NameOf(const std::string& parent, const Value& key) const {
    return (path_.empty() ? "" : parent + ".") + KeyName(key, 0);
  }

  void NoteType(const Value& tensor) {
    if (tensor.integer == 1) flat_.lost_types.tensors[tensor.text] = "ndarray";
    if (tensor.integer == 2) flat_.lost_types.tensors[tensor.text] = "DTensor";
  }

  void NoteKeys(const std::vector<Value>& entries, const std::string& name) {
    const std::string dict = path_.empty() ? "the saved object" : name;
    bool all_strings = true;
    for (size_t i = 0; i < entries.size(); i += 2) {
      if (!HasSpelling(entries[i])) {
        Fail(ErrorKind::kUnsupported, "",
             "DCP cannot hold key #{} of {}, which is no string, plain number, Boolean or None",
             i / 2, Quoted(dict));
      }
      if (entries[i].kind == Kind::kString) continue;
      all_strings = false;
      flat_.lost_types.keys[NameOf(name, entries[i])] = TypeName(entries[i]);
    }
    if (!all_strings) flat_.respelled.push_back(dict);
  }

  void Enter(const Value& value, const std::string& name) {
    if (const auto* entries = EntriesOf(value)) {
      NoteKeys(*entries, name);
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
    const std::string name = NameOf(parent, key);
    path_.push_back(std::move(key));
    if (IsEntered(value)) {
      Enter(value, name);
    } else if (names_.insert(name).second) {
      if (value.kind == Kind::kTensor) NoteType(value);
      flat_.items.push_back(
          {name, path_, value.kind == Kind::kTensor ? Value::TensorNamed(value.text) : value});
    } else {
      Fail(ErrorKind::kUnsupported, "", "two values have the path {}, which DCP cannot tell apart",
           Quoted(name));
    }
    path_.pop_back();
  }

  FlatTree flat_;
  std::vector<Value> path_;
  std::unordered_set<std::string> names_;
};

}  // namespace

FlatTree Flatten(const Value& tree, const std::vector<std::string>& tensors) {
  return Flattener().Run(tree, tensors);
}

}  // namespace tensorhaul::formats::dcp
