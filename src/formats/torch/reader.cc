#include "formats/torch/reader.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/coverage.h"
#include "formats/torch/subclasses.h"

namespace tensorhaul::formats::torch {
namespace {

using pickle::Node;
using Kind = Value::Kind;

Value ObjectOf(Value callable, std::vector<Value> arguments) {
  Value object{.kind = Kind::kCall};
  object.items.push_back(std::move(callable));
  object.items.push_back({.kind = Kind::kTuple, .items = std::move(arguments)});
  object.items.insert(object.items.end(), {Value{}, Value{.kind = Kind::kList}, Value::Dict()});
  return object;
}

Value BuiltinOf(std::string_view name, Value argument) {
  return ObjectOf({.kind = Kind::kGlobal, .text = fmt::format("builtins:{}", name)},
                  {std::move(argument)});
}

// Unfolds a pickle's graph into a tree. A value that is shared appears once for each use, within
// a budget, so that each of its tensors has a name under each path.
class TreeBuilder {
 public:
  TreeBuilder(Container& container, std::vector<SavedTensor>& tensors, int64_t slack)
      : container_(container),
        tensors_(tensors),
        budget_(slack + (container.document().size() * 256)) {}

  // A tensor's `integer` is its index in the list.
  Value Build(const Node& node) {
    Charge(sizeof(Value));
    return Unfold(node);
  }

  void Charge(size_t bytes) {
    budget_ -= static_cast<int64_t>(bytes);
    if (budget_ < 0) {
      Fail(ErrorKind::kUnsupported, container_.path(),
           "the pickle expands to far more than its size, by using its values over and over");
    }
  }

  int64_t budget() const { return budget_; }
  int64_t omitted() const { return omitted_; }

 private:
  struct Uses {
    int64_t count;
    int64_t least_depth;
  };

  // The caller has charged for the Value itself.
  Value Unfold(const Node& node) {
    Charge(node.text.size());
    switch (node.kind) {
      case Node::Kind::kNone:
        return {};
      case Node::Kind::kBool:
        return {.kind = Kind::kBool, .integer = node.integer};
      case Node::Kind::kInt:
        return Value::Int(node.integer);
      case Node::Kind::kFloat:
        return Value::Float(node.real);
      case Node::Kind::kBigInt:
        return Text(Kind::kBigInt, node);
      case Node::Kind::kString:
        return Text(Kind::kString, node);
      case Node::Kind::kBytes:
        return Text(Kind::kBytes, node);
      case Node::Kind::kGlobal:
        return Text(Kind::kGlobal, node);
      case Node::Kind::kByteArray:
        return BuiltinOf("bytearray", Text(Kind::kBytes, node));
      default:
        break;
    }
    if (const auto outer = std::ranges::find(enclosing_, &node); outer != enclosing_.end()) {
      for (auto on = outer; on != enclosing_.end(); ++on) {
        if (*on != nullptr) on_cycle_.try_emplace(*on, Uses{1, on - enclosing_.begin()});
      }
      return {.kind = Kind::kCycle, .integer = enclosing_.end() - outer};
    }
    if (!MayUnfold(node)) {
      ++omitted_;
      return {.kind = Kind::kGlobal, .text = std::string(kOmitted)};
    }
    return Within(&node, [&] { return Composite(node); });
  }

  // Objects that all refer to each other have a factorial number of paths. So one that lies on a
  // cycle is unfolded a few times, and after that only nearer to the root than before.
  bool MayUnfold(const Node& node) {
    constexpr int64_t kMaxUses = 8;
    const auto found = on_cycle_.find(&node);
    if (found == on_cycle_.end()) return true;
    Uses& uses = found->second;
    const int64_t depth = std::ssize(enclosing_);
    if (++uses.count > kMaxUses && depth >= uses.least_depth) return false;
    uses.least_depth = std::min(uses.least_depth, depth);
    return true;
  }

  static Value Text(Kind kind, const Node& node) {
    return {.kind = kind, .text = std::string(node.text)};
  }

  // Builds one level of the tree, which stands for `node`, or for none if that is null.
  template <typename Make>
  Value Within(const Node* node, const Make& make) {
    if (std::ssize(enclosing_) >= kMaxTreeDepth - 4) {
      Fail(ErrorKind::kUnsupported, container_.path(), "values nest deeper than the limit of {}",
           kMaxTreeDepth);
    }
    enclosing_.push_back(node);
    Value value = make();
    enclosing_.pop_back();
    return value;
  }

  Value Holding(Kind kind, const Node* node) {
    Value value{.kind = kind};
    if (node == nullptr) return value;
    Charge(node->items.size() * sizeof(Value));
    value.items.reserve(node->items.size());
    for (const Node* item : node->items) value.items.push_back(Unfold(*item));
    return value;
  }
  Value PartHolding(Kind kind, const Node* node) {
    Charge(sizeof(Value));
    return Within(nullptr, [&] { return Holding(kind, node); });
  }

  // A state is a dict, or a pair of dicts. One of another form becomes the attribute "state".
  void AddAttributes(Value& value, const Node* state) {
    if (state == nullptr || state->kind == Node::Kind::kNone) return;
    const auto is_part = [](const Node* n) { return n->is_dict() || n->kind == Node::Kind::kNone; };
    const bool is_pair = state->is_sequence() && state->items.size() <= 2 &&
                         std::ranges::all_of(state->items, is_part);
    if (!state->is_dict() && !is_pair) {
      value.attributes = {Value::String("state"), Build(*state)};
      return;
    }
    for (const Node* part : {state, &state->at(0), &state->at(1)}) {
      if (!part->is_dict()) continue;
      for (const Node* item : part->items) value.attributes.push_back(Build(*item));
    }
  }

  Value TensorLeaf(SavedTensor saved) {
    Charge(2048 +
           (saved.stored.chunks.size() * (sizeof(Chunk) + (24 * saved.stored.shape.size()))));
    if (std::ssize(tensors_) >= kMaxTensors) {
      Fail(ErrorKind::kUnsupported, container_.path(), "holds over {} tensors", kMaxTensors);
    }
    Value leaf{.kind = Kind::kTensor,
               .is_parameter = saved.is_parameter,
               .requires_grad = saved.requires_grad,
               .integer = std::ssize(tensors_)};
    const Node* state = std::exchange(saved.state, nullptr);
    tensors_.push_back(std::move(saved));
    AddAttributes(leaf, state);
    return leaf;
  }

  Value Composite(const Node& node) {
    if (auto tensor = FindTensor(container_, node)) return TensorLeaf(std::move(*tensor));
    switch (node.kind) {
      case Node::Kind::kTuple:
        return Holding(Kind::kTuple, &node);
      case Node::Kind::kList:
        return Holding(Kind::kList, &node);
      case Node::Kind::kSet:
        return Holding(Kind::kSet, &node);
      case Node::Kind::kDict:
        return Holding(Kind::kDict, &node);
      case Node::Kind::kOrderedDict: {
        Value dict = Holding(Kind::kOrderedDict, &node);
        AddAttributes(dict, node.state);
        return dict;
      }
      case Node::Kind::kFrozenSet:
        return BuiltinOf("frozenset",
                         Within(nullptr, [&] { return PartHolding(Kind::kList, &node); }));
      case Node::Kind::kPersistent:
        // The legacy format saves a module's class as ('module', class, file, source).
        if (node.items[0]->at(0).AsString() == "module") return Build(node.items[0]->at(1));
        Fail(ErrorKind::kUnsupported, container_.path(),
             "the pickle refers to something outside it that is no storage");
      default:
        break;
    }
    Value object{.kind = node.kind == Node::Kind::kCall ? Kind::kCall : Kind::kInstance};
    object.items.push_back(Build(node.callable()));
    object.items.push_back(PartHolding(Kind::kTuple, &node.arguments()));
    object.items.push_back(node.state != nullptr ? Build(*node.state) : Value{});
    object.items.push_back(PartHolding(Kind::kList, node.appended()));
    object.items.push_back(PartHolding(Kind::kDict, node.entries()));
    return object;
  }

  Container& container_;
  std::vector<SavedTensor>& tensors_;
  int64_t budget_;
  std::vector<const Node*> enclosing_;
  std::unordered_map<const Node*, Uses> on_cycle_;
  int64_t omitted_ = 0;
};

void RequireWhole(StoredTensor& tensor, const std::string& path) {
  int64_t missing = ElementCount(tensor.shape);
  for (const Chunk& chunk : tensor.chunks) {
    missing = std::max<int64_t>(0, missing - ElementCount(chunk.box.shape));
  }
  if (missing > 0 && tensor.unreadable.empty()) tensor.unreadable = kOneRanksPart;
  MergePieces(tensor, path);
}

}  // namespace

Saved ReadSaved(Container& container, const std::string& prefix, UniqueNames& names,
                int64_t slack) {
  Saved saved;
  TreeBuilder builder(container, saved.tensors, slack);
  saved.tree = builder.Build(container.document().root());
  if (builder.omitted() > 0) {
    saved.warnings.push_back(fmt::format(
        "objects refer to each other in too many ways to unfold, so {} stands for {} of them",
        kOmitted, Counted(builder.omitted(), "repeat")));
  }
  VisitTensors(saved.tree, prefix, [&](Value& leaf, const std::string& path) {
    constexpr size_t kCopiesOfName = 6;
    builder.Charge(kCopiesOfName * path.size());
    leaf.text = names.Claim(path, container.path(), saved.warnings);
    saved.tensors[std::exchange(leaf.integer, 0)].stored.name = leaf.text;
  });
  saved.slack_used = std::max<int64_t>(slack - builder.budget(), 0);
  return saved;
}

void AddWholeTensors(Saved& saved, Catalog& catalog) {
  for (SavedTensor& tensor : saved.tensors) {
    if (tensor.is_shard) RequireWhole(tensor.stored, catalog.path);
    catalog.tensors.push_back(std::make_shared<StoredTensor>(std::move(tensor.stored)));
  }
  catalog.warnings.insert(catalog.warnings.end(), saved.warnings.begin(), saved.warnings.end());
}

bool Sniff(std::string_view start) {
  // No opcode is zero, as the third byte of a short safetensors header's length is.
  const bool pickled =
      start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 && start[2] != 0;
  // Protocol 1 has no header, and spells the legacy format's magic number in decimal.
  return pickled || start.starts_with("L119") || start.starts_with(zip::kLocalMagic);
}

Catalog OpenFile(const io::SourcePtr& file) {
  Container container(io::Extent::Whole(file), std::make_shared<zip::Inflater>());
  UniqueNames names;
  Saved saved = ReadSaved(container, "", names);
  Catalog catalog;
  catalog.format = "torch";
  catalog.path = file->name();
  catalog.metadata = container.ReadMetadata();
  AddWholeTensors(saved, catalog);
  NoteQuantization(saved.tree, catalog);
  catalog.tree = std::make_shared<Value>(std::move(saved.tree));
  return catalog;
}

Value ReadPickle(std::string_view bytes, const std::string& path) {
  if (!bytes.starts_with('\x80')) Fail(ErrorKind::kCorrupt, path, "a pickle lacks its header");
  Container container(io::Extent::Whole(io::WrapMemory(io::AsBytes(bytes), path)),
                      std::make_shared<zip::Inflater>());
  UniqueNames names;
  Saved saved = ReadSaved(container, "", names);
  if (!saved.tensors.empty()) {
    Fail(ErrorKind::kUnsupported, path, "a pickle of plain values holds a tensor");
  }
  return std::move(saved.tree);
}

}  // namespace tensorhaul::formats::torch
