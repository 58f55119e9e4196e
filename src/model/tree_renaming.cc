#include "model/tree_renaming.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"

namespace tensorhaul::model {
namespace {

void AddPlainNames(const Value& value, const std::string& path, std::vector<std::string>& names) {
  if (!value.is_dict() || value.items.empty()) {
    if (!path.empty() && !HoldsTensor(value)) names.push_back(path);
    return;
  }
  for (size_t i = 0; i < value.items.size(); i += 2) {
    AddPlainNames(value.items[i + 1], JoinPath(path, KeyName(value.items[i], i / 2)), names);
  }
}

// Such a value means something else in another place.
bool RefersOutside(const Value& value, int64_t depth) {
  const auto inner = [&](const Value& item) { return RefersOutside(item, depth + 1); };
  return (value.kind == Value::Kind::kCycle && value.integer > depth) ||
         std::ranges::any_of(value.items, inner) || std::ranges::any_of(value.attributes, inner);
}

// The path at which the rules put all of `value`, if there is one. It is empty for the root.
std::optional<std::string> NewPath(Value& value, const std::string& path, const Renamer& renamer) {
  if (value.kind == Value::Kind::kTensor || RefersOutside(value, 0)) return std::nullopt;
  std::vector<std::string> names;
  AddPlainNames(value, path, names);
  VisitTensors(value, "", [&](Value& tensor, const std::string&) { names.push_back(tensor.text); });
  std::optional<std::string> found;
  for (const std::string& name : names) {
    if (!name.starts_with(path)) return std::nullopt;
    const std::string_view below = std::string_view(name).substr(path.size());
    const std::string renamed = renamer.Apply(name);
    const bool to_root = value.is_dict() && !below.empty() && renamed == below.substr(1);
    const auto above =
        to_root ? std::optional<std::string_view>("") : WithoutSuffix(renamed, below);
    if (!above || (above->empty() && !to_root) || (found && found != above)) return std::nullopt;
    found = *above;
  }
  return found;
}

class Mover {
 public:
  Mover(const Renamer& renamer, const std::string& file) : renamer_(renamer), file_(file) {}

  // All leave before any arrives, so that two may swap places.
  void Run(Value& tree) {
    Moves moves;
    TakeOut(tree, "", moves);
    // A dict that is left empty goes, unless something is on its way into it.
    for (const Move& move : moves) {
      for (size_t dot = 0; (dot = move.to.find('.', dot + 1)) != std::string::npos;) {
        emptied_.erase(move.to.substr(0, dot));
      }
    }
    DropEmptied(tree, "");
    PutIn(tree, "", std::move(moves));
  }

 private:
  struct Move {
    std::string to;  // Below the dict that it is being put in; empty for that dict itself.
    Value value;
    std::optional<Value> key{};  // Its own, if it keeps that.
    bool had_number = false;     // Its old key was an integer, as those of an optimizer's state.

    Value NewKey() const {
      int64_t number = 0;
      std::from_chars(to.data(), to.data() + to.size(), number);
      const bool is_number = had_number && std::to_string(number) == to;
      return key.value_or(is_number ? Value::Int(number) : Value::String(to));
    }
  };
  using Moves = std::vector<Move>;

  // Returns whether that left nothing in the dict but emptied ones.
  bool TakeOut(Value& dict, const std::string& path, Moves& moves) {
    std::vector<Value> kept;
    bool emptied = !dict.items.empty();
    for (size_t i = 0; i < dict.items.size(); i += 2) {
      Value& value = dict.items[i + 1];
      const std::string from = JoinPath(path, KeyName(dict.items[i], i / 2));
      std::optional<std::string> to = NewPath(value, from, renamer_);
      if (to && *to != from) {
        VisitTensors(value, "", [&](Value& tensor, const std::string&) {
          tensor.text = renamer_.Apply(tensor.text);
        });
        const bool had_number = dict.items[i].kind == Value::Kind::kInt;
        moves.push_back({std::move(*to), std::move(value), {}, had_number});
        continue;
      }
      if (!to && value.is_dict() && TakeOut(value, from, moves)) {
        emptied_.insert(from);
      } else {
        emptied = false;
      }
      kept.push_back(std::move(dict.items[i]));
      kept.push_back(std::move(value));
    }
    dict.items = std::move(kept);
    return emptied;
  }

  void DropEmptied(Value& dict, const std::string& path) const {
    std::vector<Value> kept;
    for (size_t i = 0; i < dict.items.size(); i += 2) {
      if (Value& value = dict.items[i + 1]; value.is_dict() && !value.items.empty()) {
        DropEmptied(value, JoinPath(path, KeyName(dict.items[i], i / 2)));
      }
      const bool is_empty = dict.items[i + 1].is_dict() && dict.items[i + 1].items.empty();
      if (is_empty && emptied_.contains(JoinPath(path, KeyName(dict.items[i], i / 2)))) continue;
      kept.push_back(std::move(dict.items[i]));
      kept.push_back(std::move(dict.items[i + 1]));
    }
    dict.items = std::move(kept);
  }

  // Each goes into the deepest dict whose path it continues, and two dicts of one path are merged.
  void PutIn(Value& dict, const std::string& path, Moves moves) const {
    std::unordered_map<std::string, size_t> places;
    for (size_t i = 0; i < dict.items.size(); i += 2) places[KeyName(dict.items[i], i / 2)] = i + 1;
    std::map<size_t, Moves> deeper;
    for (size_t m = 0; m < moves.size(); ++m) {
      Move move = std::move(moves[m]);
      if (move.to.empty() && !move.key) {
        std::vector<Value>& items = move.value.items;
        for (size_t i = 0; i < items.size(); i += 2) {
          moves.push_back({KeyName(items[i], i / 2), std::move(items[i + 1]), items[i]});
        }
      } else if (const size_t place = Descend(dict, places, move); place != 0) {
        deeper[place].push_back(std::move(move));
      } else if (const auto [other, is_new] = places.emplace(move.to, dict.items.size() + 1);
                 is_new) {
        Value key = move.NewKey();
        dict.Add(std::move(key), std::move(move.value));
      } else if (move.value.kind != Value::Kind::kTensor ||
                 dict.items[other->second].kind != Value::Kind::kTensor) {
        // Of two tensors, the one that stayed is renamed by itself, and its name is the other's
        // now.
        Fail(ErrorKind::kInvalidArgument, file_, "the rename rules would put two values at {}",
             Quoted(JoinPath(path, move.to)));
      }
    }
    for (auto& [place, below] : deeper) {
      PutIn(dict.items[place], JoinPath(path, KeyName(dict.items[place - 1], place / 2)),
            std::move(below));
    }
  }

  // The place of the inner dict that `move` belongs in, whose key is then taken off it; or 0.
  static size_t Descend(const Value& dict, const std::unordered_map<std::string, size_t>& places,
                        Move& move) {
    const std::string dotted = move.value.is_dict() ? move.to + "." : move.to;
    for (size_t dot = dotted.find('.'); dot != std::string::npos; dot = dotted.find('.', dot + 1)) {
      const auto inner = places.find(dotted.substr(0, dot));
      if (inner == places.end() || !dict.items[inner->second].is_dict() ||
          dot + 1 == move.to.size())
        continue;
      move.to.erase(0, dot + 1);
      move.key.reset();
      return inner->second;
    }
    return 0;
  }

  const Renamer& renamer_;
  const std::string& file_;
  std::unordered_set<std::string> emptied_;  // Paths of dicts.
};

}  // namespace

std::vector<std::string> NamesOfPlainValues(const Value& tree) {
  std::vector<std::string> names;
  AddPlainNames(tree, "", names);
  return names;
}

void RenameTree(Value& tree, const Renamer& renamer, const std::string& file) {
  Mover(renamer, file).Run(tree);
}

}  // namespace tensorhaul::model
