#pragma once

#include <cstdint>
#include <deque>
#include <forward_list>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensorhaul/tensor.h"

namespace tensorhaul::pickle {

inline constexpr int64_t kMaxBytes = int64_t{1} << 31;

struct Node;
// A large dict's values by name, filled by the first look-up. A pickle can use one dict any number
// of times, so searching it each time would be quadratic.
using KeyIndex = std::optional<std::unordered_map<std::string_view, const Node*>>;

// One value of a pickle. Nodes are shared and may form cycles, so whoever walks them recursively
// must bound both the depth and the number of visits.
struct Node {
  enum class Kind : uint8_t {
    kNone,
    kBool,    // integer
    kInt,     // integer
    kBigInt,  // text: little-endian two's complement; only what does not fit an int64
    kFloat,   // real
    kString,  // text, not checked to be UTF-8
    kBytes,   // text
    kByteArray,
    kTuple,  // items
    kList,
    kSet,
    kFrozenSet,
    kDict,         // items: key, value, key, value, ...
    kOrderedDict,  // The same, and maybe a state.
    kGlobal,       // text: "module:name", with Python 3's names for the built-in modules
    kCall,         // What callable(*arguments) would have returned.
    kInstance,     // What callable.__new__(callable, *arguments) would have returned.
    kPersistent,   // items: the one persistent id
    kFolded,       // text: the name of the object's class; integer: what a Fold made of it
  };

  Kind kind = Kind::kNone;
  // These three are the reader's own.
  bool is_reused = false;
  uint16_t nesting = 0;
  uint32_t serial = 0;
  union {
    int64_t integer = 0;
    double real;
    KeyIndex* key_index;  // Of a dict; null if it is small.
  };
  std::string_view text{};
  // For an object: its callable, the tuple of arguments, and, if any were added to it, a list of
  // appended items and a dict of entries. Use the accessors.
  std::vector<Node*> items{};
  const Node* state = nullptr;  // What BUILD gave to an object.

  bool is_object() const { return kind == Kind::kCall || kind == Kind::kInstance; }
  bool is_dict() const { return kind == Kind::kDict || kind == Kind::kOrderedDict; }
  bool is_sequence() const { return kind == Kind::kTuple || kind == Kind::kList; }

  // These need is_object(). The last two may be null.
  const Node& callable() const { return *items[0]; }
  const Node& arguments() const { return *items[1]; }
  const Node* appended() const { return items.size() > 2 ? items[2] : nullptr; }
  const Node* entries() const { return items.size() > 2 ? items[3] : nullptr; }

  // "module:name" of the class or function that makes this object; empty for anything else.
  std::string_view maker() const;
  // The same without the module, since torch moves its classes between releases.
  std::string_view maker_name() const;

  // A dict's value, or an object's attribute or slot, by name. A None node if there is none.
  // Only one thread at a time may look into a document.
  const Node& operator[](std::string_view key) const;
  // An item of a tuple or list. A None node if there is none.
  const Node& at(size_t index) const;

  std::optional<int64_t> AsInt() const;
  std::optional<std::string_view> AsString() const;
  // A tuple, list or torch.Size of at most kMaxRank integers.
  std::optional<Dims> AsDims() const;
};

// Is shown each object once it has its state. It may return a number to stand for the object, whose
// nodes are then freed, though not their texts. So millions of small objects take little memory.
using Fold = std::function<std::optional<int64_t>(const Node& object)>;

// A parsed pickle. Nothing in it is imported or called: classes and functions stay names.
// Only the spellings of bytes, bytearray, set, frozenset and OrderedDict are recognised.
class Document {
 public:
  // Reads the pickle (protocols 1 to 5) that `bytes` starts with. The nodes point into `bytes`.
  // Throws kTruncated if it ends early, and kCorrupt or kUnsupported otherwise, naming `path`.
  // One that shows itself to be longer than `limit` is unsupported, even if it ends early.
  static Document Parse(std::string_view bytes, std::string_view path, int64_t limit = INT64_MAX,
                        const Fold& fold = {});

  // NOLINTNEXTLINE(performance-noexcept-move-constructor): moving a deque allocates.
  Document(Document&&) = default;
  Document& operator=(Document&&) = default;

  const Node& root() const { return *root_; }
  // The pickle's length, which may be less than that of the bytes given.
  int64_t size() const { return size_; }
  // Every kPersistent node, in the order read.
  const std::vector<const Node*>& persistent_ids() const { return persistent_ids_; }

 private:
  friend class Machine;
  Document() = default;

  std::deque<Node> nodes_;
  std::deque<std::string> texts_;
  std::forward_list<KeyIndex> key_indexes_;
  std::vector<const Node*> persistent_ids_;
  const Node* root_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace tensorhaul::pickle
