#include "catalog/value_tree.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "base/fail.h"

namespace tensorhaul {
namespace {

using Kind = Value::Kind;
using Visitor = std::function<void(Value&, const std::string&)>;

void CheckWellFormed(const Value& value, int depth) {
  if (depth > kMaxTreeDepth) {
    Fail(ErrorKind::kUnsupported, "", "values nest deeper than the limit of {}", kMaxTreeDepth);
  }
  const auto& items = value.items;
  const bool whole_object = items.size() == 5 && items[Value::kArguments].kind == Kind::kTuple &&
                            items[Value::kAppended].kind == Kind::kList &&
                            items[Value::kEntries].kind == Kind::kDict;
  if ((value.is_dict() && items.size() % 2 != 0) || value.attributes.size() % 2 != 0 ||
      (value.is_object() && !whole_object)) {
    Fail(ErrorKind::kInvalidArgument, "", "a dict or an object in the tree lacks one of its items");
  }
}

class TensorWalk {
 public:
  explicit TensorWalk(const Visitor& visit) : visit_(visit) {}

  // `is_state` marks an object's state, and the dicts of a state that is a pair.
  void Walk(Value& value, const std::string& path, int depth, bool is_state = false) {
    CheckWellFormed(value, depth);
    if (value.kind == Kind::kTensor) visit_(value, path);
    if (value.is_dict()) {
      WalkPairs(value.items, path, depth, is_state);
    } else if (value.is_object()) {
      for (size_t i = 0; i < value.items.size(); ++i) {
        Walk(value.items[i], path, depth + 1, i == Value::kState);
      }
    } else {
      for (size_t i = 0; i < value.items.size(); ++i) {
        Value& item = value.items[i];
        const bool slots = is_state && value.items.size() == 2 && item.is_dict();
        if (IsLeaf(item)) continue;
        Walk(item, slots ? path : Below(path, std::to_string(i)), depth + 1, slots);
      }
    }
    WalkPairs(value.attributes, path, depth, false);
  }

 private:
  static bool IsLeaf(const Value& value) {
    return value.kind != Kind::kTensor && !value.is_object() && value.items.empty() &&
           value.attributes.empty();
  }

  // Overlong paths are cut, to stay cheap; only a tensor at such a path is an error.
  static std::string Below(const std::string& path, std::string_view name) {
    return path.size() > kMaxNameBytes ? path : JoinPath(path, name.substr(0, kMaxNameBytes + 1));
  }

  void WalkPairs(std::vector<Value>& pairs, const std::string& path, int depth, bool is_state) {
    for (size_t i = 0; i < pairs.size(); i += 2) {
      if (IsLeaf(pairs[i]) && IsLeaf(pairs[i + 1])) continue;
      const std::string key = KeyName(pairs[i], i / 2);
      const bool hidden =
          is_state && (key == "_parameters" || key == "_buffers" || key == "_modules");
      if (!IsLeaf(pairs[i])) Walk(pairs[i], Below(path, key + ".key"), depth + 1);
      Walk(pairs[i + 1], hidden ? path : Below(path, key), depth + 1);
    }
  }

  const Visitor& visit_;
};

// Gathers what lies at `path` (into `exact`) and under it through dotted keys (into `loose`).
void Gather(const Value& tree, std::string_view path, std::vector<const Value*>& exact,
            Value& loose) {
  const auto* entries = EntriesOf(tree);
  const bool listed = tree.kind == Kind::kList || tree.kind == Kind::kTuple;
  const size_t count = entries != nullptr ? entries->size() / 2 : (listed ? tree.items.size() : 0);
  for (size_t i = 0; i < count; ++i) {
    const std::string key = listed ? std::to_string(i) : KeyName((*entries)[2 * i], i);
    const Value& child = listed ? tree.items[i] : (*entries)[(2 * i) + 1];
    if (key == path) {
      exact.push_back(&child);
    } else if (path.starts_with(key + ".")) {
      Gather(child, path.substr(key.size() + 1), exact, loose);
    } else if (key.starts_with(path) && key[path.size()] == '.') {
      loose.Add(Value::String(key.substr(path.size() + 1)), child);
    }
  }
}

class Pruner {
 public:
  explicit Pruner(std::span<const std::string> names) : wanted_(names.begin(), names.end()) {}

  // Returns whether `value` itself is to go.
  bool Prune(Value& value) {
    if (value.kind == Kind::kTensor && !wanted_.contains(value.text)) return true;
    PrunePairs(value.attributes);
    if (value.is_dict()) return PrunePairs(value.items);
    for (Value& item : value.items) {
      if (Prune(item) && item.kind == Kind::kTensor) item = {};
    }
    return false;
  }

 private:
  // Returns whether that emptied them.
  bool PrunePairs(std::vector<Value>& pairs) {
    std::vector<Value> kept;
    for (size_t i = 0; i < pairs.size(); i += 2) {
      if (Prune(pairs[i]) || Prune(pairs[i + 1])) continue;
      kept.push_back(std::move(pairs[i]));
      kept.push_back(std::move(pairs[i + 1]));
    }
    const bool emptied = kept.empty() && !pairs.empty();
    pairs = std::move(kept);
    return emptied;
  }

  std::unordered_set<std::string_view> wanted_;
};

// Adds tensors to a dict. `names` pairs each tensor's name with its part below this dict.
using Additions = std::vector<std::pair<std::string_view, std::string_view>>;
void AddTensors(Value& dict, const Additions& names) {
  std::unordered_map<std::string, size_t> places;
  for (size_t i = 0; i < dict.items.size(); i += 2) places[KeyName(dict.items[i], i / 2)] = i + 1;
  std::map<size_t, Additions> deeper;
  for (const auto& [name, rest] : names) {
    size_t dot = rest.find('.');
    for (; dot != std::string_view::npos; dot = rest.find('.', dot + 1)) {
      const auto child = places.find(std::string(rest.substr(0, dot)));
      if (child == places.end() || !dict.items[child->second].is_dict()) continue;
      deeper[child->second].emplace_back(name, rest.substr(dot + 1));
      break;
    }
    if (dot != std::string_view::npos) continue;
    if (places.contains(std::string(rest))) {
      Fail(ErrorKind::kInvalidArgument, "", "tensor {} would take the key of another value",
           Quoted(name));
    }
    dict.Add(Value::String(std::string(rest)), Value::TensorNamed(std::string(name)));
  }
  for (const auto& [place, below] : deeper) AddTensors(dict.items[place], below);
}

Additions Missing(Value& tree, std::span<const std::string> names) {
  std::unordered_set<std::string> present;
  VisitTensors(tree, "", [&](Value& tensor, const std::string&) { present.insert(tensor.text); });
  Additions missing;
  for (const std::string& name : names) {
    if (!present.contains(name)) missing.emplace_back(name, name);
  }
  return missing;
}

void CollectPlain(const Value& value, const std::string& path, std::vector<std::string>& paths) {
  if (value.kind == Kind::kTensor || (value.is_dict() && value.items.empty())) return;
  const auto* entries = EntriesOf(value);
  if (entries != nullptr && (path.empty() || HoldsTensor(value))) {
    for (size_t i = 0; i < entries->size(); i += 2) {
      CollectPlain((*entries)[i + 1], JoinPath(path, KeyName((*entries)[i], i / 2)), paths);
    }
  } else if (!value.is_object() && HoldsTensor(value)) {
    for (size_t i = 0; i < value.items.size(); ++i) {
      CollectPlain(value.items[i], JoinPath(path, std::to_string(i)), paths);
    }
  } else {
    paths.push_back(path.empty() ? "the saved object" : path);
  }
}

// "a" and "a.b" for "a.b.c".
std::vector<std::string> Ancestors(const std::string& path) {
  std::vector<std::string> ancestors;
  for (size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1)) {
    ancestors.push_back(path.substr(0, dot));
  }
  return ancestors;
}

std::string FloatName(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

}  // namespace

std::string JoinPath(std::string_view path, std::string_view name) {
  return path.empty() ? std::string(name) : fmt::format("{}.{}", path, name);
}

bool HasSpelling(const Value& key) {
  return key.kind == Kind::kString || key.kind == Kind::kInt || key.kind == Kind::kFloat ||
         key.kind == Kind::kBool || key.kind == Kind::kNone;
}

std::string KeyName(const Value& key, size_t position) {
  switch (key.kind) {
    case Kind::kString:
      return key.text;
    case Kind::kInt:
      return std::to_string(key.integer);
    case Kind::kFloat:
      return FloatName(key.real);
    case Kind::kBool:
      return key.integer != 0 ? "True" : "False";
    case Kind::kNone:
      return "None";
    default:
      return fmt::format("#{}", position);
  }
}

void VisitTensors(Value& tree, const std::string& path, const Visitor& visit) {
  TensorWalk(visit).Walk(tree, path, 0);
}

const std::vector<Value>* EntriesOf(const Value& value) {
  if (value.is_dict()) return &value.items;
  if (!value.is_object()) return nullptr;
  const std::vector<Value>& arguments = value.items[Value::kArguments].items;
  if (value.items[Value::kCallable].text == "collections:Counter" && arguments.size() == 1) {
    return EntriesOf(arguments[0]);
  }
  const std::vector<Value>& entries = value.items[Value::kEntries].items;
  return entries.empty() ? nullptr : &entries;
}

const Value& EntryOf(const Value& dict, std::string_view key) {
  static const Value kNone;
  const std::vector<Value>* const entries = EntriesOf(dict);
  for (size_t i = 0; entries != nullptr && i + 1 < entries->size(); i += 2) {
    if ((*entries)[i].kind == Kind::kString && (*entries)[i].text == key) return (*entries)[i + 1];
  }
  return kNone;
}

bool HoldsTensor(const Value& tree) {
  return tree.kind == Kind::kTensor || std::ranges::any_of(tree.items, HoldsTensor) ||
         std::ranges::any_of(tree.attributes, HoldsTensor);
}

std::string UniqueNames::Claim(const std::string& path, const std::string& file,
                               std::vector<std::string>& warnings) {
  if (path.size() > kMaxNameBytes) {
    Fail(ErrorKind::kUnsupported, file,
         "the name of tensor {} is longer than the limit of {} bytes", Quoted(path), kMaxNameBytes);
  }
  const std::string wanted = path.empty() ? "tensor" : path;
  std::string name = wanted;
  while (!uses_.emplace(name, 1).second) name = fmt::format("{}#{}", wanted, ++uses_[wanted]);
  if (name != wanted) {
    warnings.push_back(fmt::format("two tensors have the path {}; the later one is called {}",
                                   Quoted(wanted), Quoted(name)));
  }
  return name;
}

Value SelectSubtree(const Value& tree, const std::string& path) {
  std::vector<const Value*> exact;
  Value part = Value::Dict();
  Gather(tree, path, exact, part);
  if (exact.size() == 1 && part.items.empty()) {
    part = *exact[0];
  } else {
    for (const Value* value : exact) {
      if (value->is_dict())
        part.items.insert(part.items.end(), value->items.begin(), value->items.end());
    }
  }
  const std::string prefix = path + ".";
  VisitTensors(part, "", [&](Value& tensor, const std::string&) {
    if (tensor.text.starts_with(prefix)) tensor.text.erase(0, prefix.size());
  });
  return part;
}

void KeepTensors(Value& tree, std::span<const std::string> names) {
  // Adding comes first, so that a dict whose tensors were all renamed keeps its place.
  const Additions missing = Missing(tree, names);
  if (!missing.empty() && !tree.is_dict()) {
    tree = Value::Dict();
    AddTensors(tree, Missing(tree, names));
  } else if (!missing.empty()) {
    AddTensors(tree, missing);
  }
  if (Pruner(names).Prune(tree) && !tree.is_dict()) tree = Value::Dict();
}

void WarnOfStrandedValues(Value& tree, std::span<const std::string> names,
                          std::vector<std::string>& warnings) {
  if (!HoldsTensor(tree) || Missing(tree, names).empty()) return;
  std::vector<std::string> plain = PathsOfPlainValues(tree);
  if (tree.is_dict()) {
    std::unordered_set<std::string> vacated;
    VisitTensors(tree, "", [&](Value&, const std::string& path) {
      for (std::string& above : Ancestors(path)) vacated.insert(std::move(above));
    });
    for (const std::string& name : names) {
      for (const std::string& above : Ancestors(name)) vacated.erase(above);
    }
    std::erase_if(plain, [&](const std::string& path) {
      return std::ranges::none_of(
          Ancestors(path), [&](const std::string& above) { return vacated.contains(above); });
    });
  }
  if (plain.empty()) return;
  warnings.push_back(
      (tree.is_dict()
           ? "the rules do not move these values, so they stay behind at their old paths: "
           : "the new names need a dict at the root, so these values are left out: ") +
      QuotedList(plain));
}

std::vector<std::string> PathsOfPlainValues(const Value& tree) {
  std::vector<std::string> paths;
  CollectPlain(tree, "", paths);
  return paths;
}

}  // namespace tensorhaul
