#include "formats/containers/pickle/reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "base/fail.h"
#include "base/little_endian.h"
#include "base/text.h"
#include "formats/containers/pickle/big_integer.h"
#include "formats/containers/pickle/opcodes.h"

namespace tensorhaul::pickle {

using Kind = Node::Kind;
using Nodes = std::vector<Node*>;

namespace {

constexpr int kMaxNesting = 10'000;
constexpr size_t kMaxGlobalBytes = 4096;
// Python's own limit. The conversion takes quadratic time.
constexpr size_t kMaxDigits = 4300;

// Marks every memo index that the pickle may fetch. It looks at bytes and not at opcodes, so it
// marks a few too many.
std::vector<bool> FindFetchedIndices(std::string_view bytes) {
  std::vector<bool> fetched(bytes.size() + 257);
  std::fill_n(fetched.begin(), 256, true);
  for (size_t at = 0;
       (at = bytes.find(static_cast<char>(Op::kLongBinGet), at)) != std::string_view::npos;) {
    const uint64_t index = ReadLittle(bytes.substr(++at, 4));
    if (index < fetched.size()) fetched[index] = true;
  }
  return fetched;
}

}  // namespace

// The pickle stack machine, with every call replaced by a node that describes it.
class Machine {
 public:
  Machine(std::string_view bytes, std::string_view path, int64_t limit, const Fold& fold)
      : bytes_(bytes),
        path_(path),
        limit_(limit),
        copy_budget_((2 * std::ssize(bytes)) + 65536),
        fold_(fold) {
    if (fold) fetched_ = FindFetchedIndices(bytes);
  }

  Document Run() {
    if (bytes_.starts_with(static_cast<char>(Op::kProto))) {
      NextOp();
      protocol_ = Number(1);
    }
    if (protocol_ < 1 || protocol_ > 5) {
      Fail(ErrorKind::kUnsupported, path_, "pickle protocol {} is not read; 1 to 5 are", protocol_);
    }
    for (Op op = NextOp(); op != Op::kStop; op = NextOp()) {
      if (Node* scalar = Scalar(op)) {
        stack_.push_back(scalar);
      } else if (!Container(op) && !Object(op) && !Control(op)) {
        if (protocol_ == 1) Fail(ErrorKind::kUnsupported, path_, "not a pickle of protocol 1 to 5");
        Bad(fmt::format("opcode 0x{:02x} is not one that checkpoints use", static_cast<int>(op)));
      }
    }
    document_.root_ = Pop();
    document_.size_ = static_cast<int64_t>(at_);
    return std::move(document_);
  }

 private:
  [[noreturn]] void Bad(std::string_view why) const {
    Fail(ErrorKind::kCorrupt, path_, "bad pickle at its byte {}: {}", at_, why);
  }

  // At least `needed` more bytes should have followed.
  [[noreturn]] void Truncated(uint64_t needed) const {
    if (limit_ != INT64_MAX && needed > limit_ - at_) {
      Fail(ErrorKind::kUnsupported, path_, "a pickle is larger than the limit of {} bytes", limit_);
    }
    Fail(ErrorKind::kTruncated, path_, "truncated: a pickle ends early, after {}",
         Counted(std::ssize(bytes_), "byte"));
  }

  std::string_view Take(uint64_t count) {
    if (count > bytes_.size() - at_) Truncated(count);
    at_ += count;
    return bytes_.substr(at_ - count, count);
  }
  uint64_t Number(int width) { return ReadLittle(Take(width)); }
  Op NextOp() { return static_cast<Op>(Number(1)); }
  std::string_view Line() {
    const size_t end = bytes_.find('\n', at_);
    if (end == std::string_view::npos) Truncated(bytes_.size() - at_ + 1);
    const std::string_view line = Take(end + 1 - at_);
    return line.substr(0, line.size() - 1);
  }

  size_t Floor() const { return marks_.empty() ? 0 : marks_.back(); }
  Node* Top() const {
    if (stack_.size() <= Floor()) Bad("the stack is empty");
    return stack_.back();
  }
  Node* Pop() {
    Node* top = Top();
    stack_.pop_back();
    return top;
  }
  Nodes PopMany(size_t count) {
    if (count > stack_.size() - Floor()) Bad("the stack is too short");
    Nodes items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  Nodes PopToMark() {
    if (marks_.empty()) Bad("a mark is missing");
    Nodes items = PopMany(stack_.size() - Floor());
    marks_.pop_back();
    return items;
  }

  // Whatever is copied out of a memoized value is counted, since it can be asked for repeatedly.
  void ChargeCopy(size_t size) {
    copy_budget_ -= static_cast<int64_t>(size);
    if (copy_budget_ < 0) {
      Fail(ErrorKind::kUnsupported, path_, "the pickle expands to far more than its size");
    }
  }
  void CheckNesting(size_t nesting) const {
    if (nesting > kMaxNesting) {
      Fail(ErrorKind::kUnsupported, path_, "the pickle nests deeper than the limit of {}",
           kMaxNesting);
    }
  }
  void Nest(Node& parent, const Node& child) const {
    if (&parent == &child) return;
    CheckNesting(child.nesting + 1);
    parent.nesting = std::max<uint16_t>(parent.nesting, child.nesting + 1);
  }

  // Folding frees the nodes that were made after an object. That is safe while each node is on the
  // stack just once. A node that can come back, and all that it holds or is given, must stay.
  Node* Reused(Node* node) {
    node->is_reused = true;
    kept_count_ = node_count_;
    return node;
  }
  void NoteChange(Node* node) {
    if (node->is_reused) Reused(node);
  }

  void FoldIfWanted(Node& object) {
    const std::optional<int64_t> number =
        fold_ && object.is_object() ? fold_(object) : std::nullopt;
    if (!number) return;
    object.text = object.maker_name();
    object.kind = Kind::kFolded;
    object.integer = *number;
    object.items = Nodes();
    object.state = nullptr;
    for (; node_count_ > std::max<size_t>(kept_count_, size_t{object.serial} + 1); --node_count_) {
      document_.nodes_.pop_back();
    }
  }

  void IndexIfLarge(Node& node) {
    constexpr size_t kMostItemsToSearch = 128;
    if (node.is_dict() && node.items.size() > kMostItemsToSearch && node.key_index == nullptr) {
      node.key_index = &document_.key_indexes_.emplace_front();
    }
  }

  Node* Make(Kind kind, Nodes items = {}) {
    if (node_count_ > UINT32_MAX) Bad("it has too many values");
    Node& node = document_.nodes_.emplace_back();
    node.kind = kind;
    node.serial = node_count_++;
    node.items = std::move(items);
    for (const Node* item : node.items) Nest(node, *item);
    IndexIfLarge(node);
    return &node;
  }
  Node* Text(Kind kind, std::string_view text) {
    Node* node = Make(kind);
    node->text = text;
    return node;
  }
  Node* OwnedText(Kind kind, std::string text) {
    return Text(kind, document_.texts_.emplace_back(std::move(text)));
  }
  // It may hold any bytes, such as a NumPy array's, which Python 3 must read as Latin-1.
  Node* Python2String(std::string_view bytes) {
    return IsUtf8(bytes) ? Text(Kind::kString, bytes)
                         : OwnedText(Kind::kString, Latin1ToUtf8(bytes));
  }
  Node* Integer(int64_t value, Kind kind = Kind::kInt) {
    Node* node = Make(kind);
    node->integer = value;
    return node;
  }
  // The commonest values cannot change, and share one node each.
  Node* Shared(size_t slot, Kind kind, int64_t value = 0) {
    if (shared_[slot] == nullptr) shared_[slot] = Reused(Integer(value, kind));
    return shared_[slot];
  }

  Node* Long(std::string_view bytes) {
    const bool negative = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0;
    const char fill = negative ? '\xFF' : '\0';
    std::string low(bytes.substr(0, 8));
    low.resize(8, fill);
    const auto value = static_cast<int64_t>(ReadLittle(low));
    const bool fits =
        (value < 0) == negative && bytes.find_first_not_of(fill, 8) == std::string_view::npos;
    return fits ? Integer(value) : Text(Kind::kBigInt, bytes);
  }

  // Protocol 1 spells Booleans and integers beyond 32 bits as text. Python 2 always did the latter.
  Node* DecimalInt(std::string_view line) {
    if (line == "00" || line == "01") return Integer(line == "01" ? 1 : 0, Kind::kBool);
    if (line.ends_with('L')) line.remove_suffix(1);
    int64_t value = 0;
    const auto parsed = std::from_chars(line.data(), line.data() + line.size(), value);
    if (parsed.ec == std::errc::invalid_argument || parsed.ptr != line.data() + line.size()) {
      Bad("a bad integer");
    }
    if (parsed.ec == std::errc()) return Integer(value);
    if (line.size() > kMaxDigits + 1) {
      Fail(ErrorKind::kUnsupported, path_, "an integer is longer than the limit of {} digits",
           kMaxDigits);
    }
    return OwnedText(Kind::kBigInt, TwosComplement(line));
  }

  Node* Global(std::string_view module, std::string_view name) {
    if (module == "copy_reg") module = "copyreg";
    if (module == "__builtin__") {
      module = "builtins";
      if (name == "xrange") name = "range";
      if (name == "unicode") name = "str";
      if (name == "long") name = "int";
    }
    if (module.size() + name.size() > kMaxGlobalBytes) {
      Fail(ErrorKind::kUnsupported, path_,
           "the name of a class or function is longer than the limit of {} bytes", kMaxGlobalBytes);
    }
    ChargeCopy(std::max<size_t>(module.size() + name.size(), 256) - 256);
    return OwnedText(Kind::kGlobal, fmt::format("{}:{}", module, name));
  }

  Node* Scalar(Op op) {
    switch (op) {
      case Op::kBinInt1: {
        const uint64_t value = Number(1);
        return Shared(value, Kind::kInt, static_cast<int64_t>(value));
      }
      case Op::kNone:
        return Shared(256, Kind::kNone);
      case Op::kNewFalse:
        return Shared(257, Kind::kBool, 0);
      case Op::kNewTrue:
        return Shared(258, Kind::kBool, 1);
      case Op::kEmptyTuple:
        return Shared(259, Kind::kTuple);
      case Op::kBinInt2:
        return Integer(static_cast<int64_t>(Number(2)));
      case Op::kBinInt:
        return Integer(static_cast<int32_t>(Number(4)));
      case Op::kInt:
      case Op::kLong:
        return DecimalInt(Line());
      case Op::kLong1:
        return Long(Take(Number(1)));
      case Op::kLong4:
        return Long(Take(Number(4)));
      case Op::kBinFloat: {
        Node* node = Make(Kind::kFloat);
        node->real = std::bit_cast<double>(__builtin_bswap64(Number(8)));
        return node;
      }
      case Op::kShortBinString:
        return Python2String(Take(Number(1)));
      case Op::kBinString:
        return Python2String(Take(Number(4)));
      case Op::kShortBinUnicode:
        return Text(Kind::kString, Take(Number(1)));
      case Op::kBinUnicode:
        return Text(Kind::kString, Take(Number(4)));
      case Op::kBinUnicode8:
        return Text(Kind::kString, Take(Number(8)));
      case Op::kShortBinBytes:
        return Text(Kind::kBytes, Take(Number(1)));
      case Op::kBinBytes:
        return Text(Kind::kBytes, Take(Number(4)));
      case Op::kBinBytes8:
        return Text(Kind::kBytes, Take(Number(8)));
      case Op::kByteArray8:
        return Text(Kind::kByteArray, Take(Number(8)));
      case Op::kGlobal: {
        const std::string_view module = Line();
        return Global(module, Line());
      }
      case Op::kStackGlobal: {
        const Nodes parts = PopMany(2);
        if (!parts[0]->AsString() || !parts[1]->AsString()) Bad("a global's name is no string");
        return Global(parts[0]->text, parts[1]->text);
      }
      default:
        return nullptr;
    }
  }

  // Adds to the list, set or dict on top of the stack, or to an object that acts as one.
  void Extend(Kind kind, const Nodes& items) {
    Node* const top = Top();
    Node* target = top;
    if (top->is_object()) {
      top->items.resize(4);
      Node*& part = top->items[kind == Kind::kDict ? 3 : 2];
      if (part == nullptr) part = Make(kind == Kind::kDict ? Kind::kDict : Kind::kList);
      target = part;
    } else if (kind == Kind::kDict ? !top->is_dict() : top->kind != kind) {
      Bad("items are added to a value that cannot take them");
    }
    if (kind == Kind::kDict && items.size() % 2 != 0) Bad("a key has no value");
    for (const Node* item : items) Nest(*top, *item);
    target->items.insert(target->items.end(), items.begin(), items.end());
    IndexIfLarge(*target);
    NoteChange(top);
  }

  bool Container(Op op) {
    switch (op) {
      case Op::kEmptyList:
        stack_.push_back(Make(Kind::kList));
        break;
      case Op::kEmptyDict:
        stack_.push_back(Make(Kind::kDict));
        break;
      case Op::kEmptySet:
        stack_.push_back(Make(Kind::kSet));
        break;
      case Op::kTuple1:
        stack_.push_back(Make(Kind::kTuple, PopMany(1)));
        break;
      case Op::kTuple2:
        stack_.push_back(Make(Kind::kTuple, PopMany(2)));
        break;
      case Op::kTuple3:
        stack_.push_back(Make(Kind::kTuple, PopMany(3)));
        break;
      case Op::kTuple:
        stack_.push_back(Make(Kind::kTuple, PopToMark()));
        break;
      case Op::kFrozenSet:
        stack_.push_back(Make(Kind::kFrozenSet, PopToMark()));
        break;
      case Op::kAppend:
        Extend(Kind::kList, PopMany(1));
        break;
      case Op::kAppends:
        Extend(Kind::kList, PopToMark());
        break;
      case Op::kSetItem:
        Extend(Kind::kDict, PopMany(2));
        break;
      case Op::kSetItems:
        Extend(Kind::kDict, PopToMark());
        break;
      case Op::kAddItems:
        Extend(Kind::kSet, PopToMark());
        break;
      default:
        return false;
    }
    return true;
  }

  // Protocol 2 spells bytes as text with one code point for each.
  Node* FromLatin1(Kind kind, std::string_view text) {
    ChargeCopy(text.size());
    std::string bytes;
    bytes.reserve(text.size());
    for (size_t i = 0; i < text.size(); ++i) {
      const auto first = static_cast<uint8_t>(text[i]);
      if (first < 0x80) {
        bytes += text[i];
      } else if ((first & 0xFE) == 0xC2 && i + 1 < text.size()) {
        bytes += static_cast<char>((first << 6) | (text[++i] & 0x3F));
      } else {
        Bad("bytes are spelled with a character beyond Latin-1");
      }
    }
    return OwnedText(kind, std::move(bytes));
  }

  // Python 2 passed an OrderedDict its pairs; Python 3 adds them afterwards.
  Node* OrderedDict(const Node& pairs) {
    ChargeCopy(pairs.items.size());
    Nodes items;
    for (const Node* pair : pairs.items) {
      if (!pair->is_sequence() || pair->items.size() != 2) Bad("an OrderedDict needs pairs");
      items.insert(items.end(), pair->items.begin(), pair->items.end());
    }
    return Make(Kind::kOrderedDict, std::move(items));
  }

  // Protocol 1 lacks NEWOBJ. It calls _reconstructor(class, built-in base, value of that base), and
  // this gives the node that a later protocol would. Null for a base that has no such form.
  Node* Reconstructed(const Node& arguments) {
    if (arguments.items.size() != 3 || arguments.at(1).kind != Kind::kGlobal) return nullptr;
    const std::string_view base = arguments.at(1).text;
    Node* const value = arguments.items[2];
    // In general, the class may take other arguments than its base does.
    if (base == "builtins:str" || base == "builtins:unicode") {
      if (arguments.at(0).text != "torch.torch_version:TorchVersion") return nullptr;
      return Make(Kind::kInstance, {arguments.items[0], Make(Kind::kTuple, {value})});
    }
    const bool is_list = base == "builtins:list" && value->kind == Kind::kList;
    const bool is_dict = base == "builtins:dict" && value->kind == Kind::kDict;
    if (base != "builtins:object" && !is_list && !is_dict) return nullptr;
    Node* const instance = Make(Kind::kInstance, {arguments.items[0], Make(Kind::kTuple)});
    if ((!is_list && !is_dict) || value->items.empty()) return instance;
    ChargeCopy(value->items.size());
    stack_.push_back(instance);
    Extend(is_list ? Kind::kList : Kind::kDict, value->items);
    return Pop();
  }

  // The plain value that a call spells, or null.
  Node* Builtin(std::string_view function, const Node& arguments) {
    const Node& first = arguments.at(0);
    const size_t count = arguments.items.size();
    const auto encoding = arguments.at(1).AsString();
    const bool latin1 = first.AsString() && (encoding == "latin1" || encoding == "latin-1");
    const bool listed = count == 0 || (count == 1 && first.is_sequence());
    if (function == "_codecs:encode" && latin1) return FromLatin1(Kind::kBytes, first.text);
    if (function == "copyreg:_reconstructor" && protocol_ == 1) return Reconstructed(arguments);
    if (function == "builtins:bytes" && count == 0) return Make(Kind::kBytes);
    if (function == "builtins:bytearray") {
      if (latin1) return FromLatin1(Kind::kByteArray, first.text);
      if (count == 0 || first.kind == Kind::kBytes) return Text(Kind::kByteArray, first.text);
    }
    if (function == "collections:OrderedDict" && listed) return OrderedDict(first);
    if ((function == "builtins:set" || function == "builtins:frozenset") && listed) {
      ChargeCopy(first.items.size());
      return Make(function == "builtins:set" ? Kind::kSet : Kind::kFrozenSet, first.items);
    }
    return nullptr;
  }

  void PushObject(Kind kind, Nodes parts) {
    if (parts[1]->kind != Kind::kTuple) Bad("the arguments of a call are no tuple");
    const bool named = kind == Kind::kCall && parts[0]->kind == Kind::kGlobal;
    Node* plain = named ? Builtin(parts[0]->text, *parts[1]) : nullptr;
    stack_.push_back(plain != nullptr ? plain : Make(kind, std::move(parts)));
  }

  bool Object(Op op) {
    switch (op) {
      case Op::kReduce:
        PushObject(Kind::kCall, PopMany(2));
        break;
      case Op::kNewObj:
        PushObject(Kind::kInstance, PopMany(2));
        break;
      case Op::kNewObjEx:
        PushObject(Kind::kCall,
                   {Global("copyreg", "__newobj_ex__"), Make(Kind::kTuple, PopMany(3))});
        break;
      case Op::kObj: {
        const Nodes parts = PopToMark();
        if (parts.empty()) Bad("an instance has no class");
        PushObject(Kind::kInstance,
                   {parts[0], Make(Kind::kTuple, Nodes(parts.begin() + 1, parts.end()))});
        break;
      }
      case Op::kBuild: {
        const Node* state = Pop();
        if (!Top()->is_object() && Top()->kind != Kind::kOrderedDict) {
          Bad("a state is given to a value that is no object");
        }
        Nest(*Top(), *state);
        Top()->state = state;
        NoteChange(Top());
        FoldIfWanted(*Top());
        break;
      }
      case Op::kBinPersId:
        stack_.push_back(Reused(Make(Kind::kPersistent, PopMany(1))));
        document_.persistent_ids_.push_back(stack_.back());
        break;
      default:
        return false;
    }
    return true;
  }

  void Put(uint64_t index) {
    // Picklers number their memo densely, so an index cannot be far ahead of the bytes read.
    if (index > at_ + 256) Bad("a memo index is out of range");
    if (index == memo_.size()) memo_.push_back(nullptr);
    if (index >= memo_.size()) memo_.resize(index + 1);
    Node* const top = Top();
    memo_[index] = !fold_ || fetched_[index] ? Reused(top) : nullptr;
  }
  void Get(uint64_t index) {
    if (index >= memo_.size() || memo_[index] == nullptr) Bad("a memo entry is missing");
    stack_.push_back(memo_[index]);
  }

  bool Control(Op op) {
    switch (op) {
      case Op::kMark:
        CheckNesting(marks_.size() + 1);
        marks_.push_back(stack_.size());
        break;
      case Op::kPop:
        Pop();
        break;
      case Op::kPopMark:
        PopToMark();
        break;
      case Op::kDup:
        stack_.push_back(Reused(Top()));
        break;
      case Op::kFrame:
        Take(8);
        break;
      case Op::kMemoize:
        Put(memo_.size());
        break;
      case Op::kBinPut:
        Put(Number(1));
        break;
      case Op::kLongBinPut:
        Put(Number(4));
        break;
      case Op::kBinGet:
        Get(Number(1));
        break;
      case Op::kLongBinGet:
        Get(Number(4));
        break;
      default:
        return false;
    }
    return true;
  }

  std::string_view bytes_;
  std::string_view path_;
  int64_t limit_;
  int64_t copy_budget_;
  const Fold& fold_;
  std::vector<bool> fetched_;  // By memo index; only if there is a fold.
  size_t node_count_ = 0;
  size_t kept_count_ = 0;  // The first nodes, which folding may not free.
  size_t at_ = 0;
  uint64_t protocol_ = 1;  // The first that names itself is 2.
  Document document_;
  Nodes stack_;
  Nodes memo_;
  std::vector<size_t> marks_;
  std::array<Node*, 260> shared_{};
};

Document Document::Parse(std::string_view bytes, std::string_view path, int64_t limit,
                         const Fold& fold) {
  return Machine(bytes.substr(0, limit), path, limit, fold).Run();
}

}  // namespace tensorhaul::pickle
