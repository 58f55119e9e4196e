#include "formats/dcp/nesting.h"

#include <algorithm>

namespace tensorhaul::formats::dcp {
namespace {

using pickle::Node;

constexpr size_t kLongestPath = 100;

// Whether `path` is keys and indices that spell `name`.
bool Spells(const Node& path, std::string_view name) {
  if (!path.is_sequence() || path.items.empty() || path.items.size() > kLongestPath) return false;
  std::string joined;
  for (const Node* key : path.items) {
    if ((!key->AsString() && key->AsInt().value_or(-1) < 0) || joined.size() > name.size()) {
      return false;
    }
    joined += (key->AsInt() ? std::to_string(key->integer) : std::string(key->text)) + ".";
  }
  joined.pop_back();
  return joined == name;
}

}  // namespace

Nesting::Branch* Nesting::Descend(const Node& path) {
  Branch* branch = &root_;
  for (const Node* step : path.items) {
    const Branch::Kind kind = step->AsInt() ? Branch::Kind::kList : Branch::Kind::kDict;
    if (branch->kind != Branch::Kind::kUnused && branch->kind != kind) return nullptr;
    branch->kind = kind;
    if (kind == Branch::Kind::kList) {
      const int64_t gap = step->integer - std::ssize(branch->children);
      if (gap > gaps_left_) return nullptr;
      gaps_left_ -= std::max<int64_t>(gap, 0);
      if (gap >= 0) branch->children.resize(step->integer + 1);
      Branch*& child = branch->children[step->integer].second;
      if (child == nullptr) child = &branches_.emplace_back();
      branch = child;
    } else {
      Branch*& child = branch->by_key[std::string(step->text)];
      if (child == nullptr) {
        child = &branches_.emplace_back();
        branch->children.emplace_back(Value::String(std::string(step->text)), child);
      }
      branch = child;
    }
  }
  return branch->kind == Branch::Kind::kUnused ? branch : nullptr;
}

void Nesting::Add(const std::string& name, const Node& path, Value value) {
  Branch* branch = Spells(path, name) ? Descend(path) : nullptr;
  if (branch == nullptr) {
    branch = &branches_.emplace_back();
    root_.children.emplace_back(Value::String(name), branch);
  }
  branch->kind = Branch::Kind::kLeaf;
  branch->leaf = std::move(value);
}

Value Nesting::Collapse(Branch& branch) {
  if (branch.kind == Branch::Kind::kLeaf) return std::move(branch.leaf);
  const bool is_list = branch.kind == Branch::Kind::kList;
  Value value{.kind = is_list ? Value::Kind::kList : Value::Kind::kDict};
  for (auto& [key, child] : branch.children) {
    if (!is_list) value.items.push_back(std::move(key));
    value.items.push_back(child != nullptr ? Collapse(*child) : Value{});
  }
  return value;
}

Value Nesting::Finish() { return Collapse(root_); }

}  // namespace tensorhaul::formats::dcp
