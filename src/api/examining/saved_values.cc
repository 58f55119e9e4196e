#include "api/examining/saved_values.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "exec/scan.h"
#include "formats/hf_folder/index.h"
#include "model/renaming.h"
#include "model/run_parts.h"

namespace tensorhaul::api {
namespace {

using Kind = Value::Kind;

bool IsScalar(const Value& value) { return value.kind <= Kind::kBytes; }
bool IsSequence(const Value& value) {
  return value.kind == Kind::kList || value.kind == Kind::kTuple;
}

template <typename Number>
Number NumberIn(const void* bytes) {
  Number number;
  std::memcpy(&number, bytes, sizeof(number));
  return number;
}

// NumPy pickles a number as its dtype and its bytes.
std::optional<Value> NumpyNumber(const Value& value) {
  if (!value.is_object() || !value.items[Value::kCallable].text.ends_with("multiarray:scalar"))
    return std::nullopt;
  const std::vector<Value>& arguments = value.items[Value::kArguments].items;
  if (arguments.size() != 2 || !arguments[0].is_object()) return std::nullopt;
  const std::vector<Value>& dtype = arguments[0].items[Value::kArguments].items;
  const std::vector<Value>& state = arguments[0].items[Value::kState].items;
  if (dtype.empty() || state.size() < 2 || state[1].text != "<") return std::nullopt;
  const std::string& bytes = arguments[1].text;
  const auto is = [&](char kind, size_t size) {
    return bytes.size() == size && dtype[0].text == fmt::format("{}{}", kind, size);
  };
  if (is('f', 8)) return Value::Float(NumberIn<double>(bytes.data()));
  if (is('f', 4)) return Value::Float(NumberIn<float>(bytes.data()));
  if (is('i', 8)) return Value::Int(NumberIn<int64_t>(bytes.data()));
  if (is('i', 4)) return Value::Int(NumberIn<int32_t>(bytes.data()));
  return std::nullopt;
}

Value ValueOfJson(const Json& json) {
  if (const auto flag = json.AsBool()) return {.kind = Kind::kBool, .integer = *flag ? 1 : 0};
  if (const auto text = json.AsString()) return Value::String(std::string(*text));
  if (const auto count = ParseCount(json.Dump())) return Value::Int(*count);
  if (const auto real = json.AsDouble()) return Value::Float(*real);
  return {};
}

class Flattening {
 public:
  void Add(const Value& value, const std::string& path) {
    if (value.kind == Kind::kTensor || is_cut()) return;
    if (const std::vector<Value>* entries = EntriesOf(value)) {
      for (size_t i = 0; i < entries->size(); i += 2)
        Add((*entries)[i + 1], Below(path, KeyName((*entries)[i], i / 2)));
    } else if (auto number = NumpyNumber(value)) {
      values_.push_back({path, std::move(*number)});
    } else if (value.is_object() && value.items[Value::kState].is_dict()) {
      // A pickled module's attributes are its structure, and nothing that a run saved.
      const Value& state = value.items[Value::kState];
      if (!EntryOf(state, "_parameters").is_dict()) Add(state, path);
    } else if (IsSequence(value) && !std::ranges::all_of(value.items, IsScalar)) {
      for (size_t i = 0; i < value.items.size(); ++i)
        Add(value.items[i], Below(path, std::to_string(i)));
    } else if (IsScalar(value) || IsSequence(value)) {
      values_.push_back({path, value});
    } else if (!HoldsTensor(value)) {
      values_.push_back({path, Value::String(Repr(value))});
    }
  }

  // transformers' Trainer keeps its counters, and a log of its losses, in a file of their own.
  void AddTrainerState(const Json& state) {
    const auto add_scalars = [&](const Json& object, const std::string& path) {
      for (const auto& [key, value] : object.members()) {
        if (!value.is_null() && !value.is_array() && !value.is_object())
          Add(ValueOfJson(value), Below(path, key));
      }
    };
    add_scalars(state, "trainer_state");
    const auto& log = state["log_history"].members();
    const auto last = std::find_if(log.rbegin(), log.rend(), [](const Json::Member& entry) {
      return !entry.value["loss"].is_null();
    });
    if (last != log.rend()) add_scalars(last->value, "trainer_state.last_log");
  }

  bool is_cut() const { return path_bytes_left_ < 0; }
  std::vector<SavedValue> Finish() && { return std::move(values_); }

 private:
  std::string Below(const std::string& path, std::string_view key) {
    path_bytes_left_ -= std::ssize(path) + std::ssize(key) + int64_t{sizeof(SavedValue)};
    return is_cut() ? std::string() : JoinPath(path, key);
  }

  std::vector<SavedValue> values_;
  // A small file can spell very many long paths.
  int64_t path_bytes_left_ = int64_t{64} << 20;
};

template <typename Work>
void WarnIfItFails(std::vector<std::string>& warnings, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    warnings.emplace_back(error.what());
  }
}

std::string Hexadecimal(std::string_view bytes) {
  std::string digits = "0x";
  for (const char byte : bytes) digits += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return digits;
}

std::string ReprOfItems(const std::vector<Value>& items, std::string_view brackets, bool are_pairs,
                        int digits = 0) {
  std::string text(1, brackets[0]);
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += are_pairs && i % 2 == 1 ? ": " : ", ";
    text += Repr(items[i], digits);
  }
  return text + brackets[1];
}

std::string ReprOfObject(const Value& object) {
  const std::string callable = Repr(object.items[Value::kCallable]);
  const size_t start =
      object.items[Value::kCallable].kind == Kind::kGlobal ? callable.find(':') + 1 : 0;
  std::string text = callable.substr(start) + Repr(object.items[Value::kArguments]);
  for (const Value::Part part : {Value::kState, Value::kAppended, Value::kEntries}) {
    const Value& more = object.items[part];
    if (part == Value::kState ? more.kind != Kind::kNone : !more.items.empty())
      text += ' ' + Repr(more);
  }
  return text;
}

}  // namespace

std::vector<SavedValue> SavedValuesOf(const Catalog& catalog, const std::string& select,
                                      std::vector<std::string>& warnings) {
  Flattening flattening;
  for (const auto& tree : {catalog.trainer_values, catalog.tree}) {
    if (tree != nullptr) flattening.Add(*tree, "");
  }
  if (catalog.settings_failure)
    WarnIfItFails(warnings, [&] { std::rethrow_exception(catalog.settings_failure); });
  if (!catalog.folder.empty()) {
    WarnIfItFails(warnings, [&] {
      const io::Location state = catalog.folder / "trainer_state.json";
      if (state.IsFile()) flattening.AddTrainerState(formats::hf_folder::ReadJsonFile(state));
    });
  }
  if (flattening.is_cut())
    warnings.push_back(Printable(catalog.path) + ": has too many saved values to list them all");
  std::vector<SavedValue> values = std::move(flattening).Finish();
  if (select.empty()) return values;
  const std::string prefix = select + ".";
  std::erase_if(values, [&](const SavedValue& saved) { return !saved.path.starts_with(prefix); });
  for (SavedValue& saved : values) saved.path.erase(0, prefix.size());
  return values;
}

void KeepSubtreeOrValues(std::vector<views::LogicalTensor>& tensors, const std::string& select,
                         std::span<const SavedValue> values, const std::string& path) {
  if (select.empty()) return;
  const auto is_inside = [&](const views::LogicalTensor& tensor) {
    return tensor.name.starts_with(select + ".");
  };
  if (!values.empty() && std::ranges::none_of(tensors, is_inside)) {
    tensors.clear();
  } else {
    model::KeepSubtree(tensors, select, path);
  }
}

std::vector<SavedValue> ReadCounters(std::span<const views::LogicalTensor> tensors,
                                     const std::string& select, const JobOptions& job,
                                     std::vector<std::string>& warnings) {
  constexpr size_t kMostCounters = 16;
  std::vector<exec::Readings> groups;
  bool has_optimizer_step = false;
  for (const views::LogicalTensor& tensor : tensors) {
    if (!tensor.shape.empty() || tensor.dtype > DType::kF64 || groups.size() == kMostCounters ||
        !tensor.stored[0]->unreadable.empty()) {
      continue;
    }
    const model::RunPart part = model::PartOfRun(JoinPath(select, tensor.name));
    // An optimizer has the same step for each of its parameters.
    const bool is_wanted =
        part == model::RunPart::kOptimizer
            ? tensor.name.ends_with(".step") && !std::exchange(has_optimizer_step, true)
            : part == model::RunPart::kTrainer && !Contains(tensor.name, "ema");
    if (is_wanted) groups.push_back({{&tensor, DType::kF64}});
  }
  std::vector<SavedValue> values;
  if (groups.empty()) return values;
  WarnIfItFails(warnings, [&] {
    std::vector<double> numbers(groups.size());
    exec::IntegrityCheck integrity(true);
    exec::Scan(groups, integrity, job,
               [&](size_t g, auto runs) { numbers[g] = NumberIn<double>(runs[0].data()); });
    for (size_t g = 0; g < groups.size(); ++g) {
      const views::LogicalTensor& tensor = *groups[g][0].tensor;
      const bool is_count = !IsFloating(tensor.dtype) && std::abs(numbers[g]) <= 0x1p53;
      values.push_back({tensor.name, is_count ? Value::Int(std::llround(numbers[g]))
                                              : Value::Float(numbers[g])});
    }
  });
  return values;
}

bool AreEqual(const Value& a, const Value& b) {
  if (IsSequence(a) && IsSequence(b)) return std::ranges::equal(a.items, b.items, AreEqual);
  return a.kind == b.kind && a.integer == b.integer && a.text == b.text &&
         (a.real == b.real || (std::isnan(a.real) && std::isnan(b.real)));
}

std::string Repr(const Value& value, int digits) {
  switch (value.kind) {
    case Kind::kFloat:
      return digits > 0 ? fmt::format("{:.{}g}", value.real, digits) : KeyName(value, 0);
    case Kind::kString:
      return "'" + value.text + "'";
    case Kind::kBytes:
      return "bytes " + Hexadecimal(value.text);
    case Kind::kBigInt:
      return Hexadecimal(std::string(value.text.rbegin(), value.text.rend()));
    case Kind::kList:
      return ReprOfItems(value.items, "[]", false, digits);
    case Kind::kTuple:
      return ReprOfItems(value.items, "()", false, digits);
    case Kind::kSet:
    case Kind::kDict:
    case Kind::kOrderedDict:
      return ReprOfItems(value.items, "{}", value.is_dict());
    case Kind::kTensor:
    case Kind::kGlobal:
      return value.text;
    case Kind::kCall:
    case Kind::kInstance:
      return ReprOfObject(value);
    case Kind::kCycle:
      return "...";
    default:
      return KeyName(value, 0);
  }
}

}  // namespace tensorhaul::api
