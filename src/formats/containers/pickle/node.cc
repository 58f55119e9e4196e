#include "base/dims.h"
#include "formats/containers/pickle/reader.h"

namespace tensorhaul::pickle {
namespace {

const Node kAbsent{};

// Longer keys are not indexed, since one long string can be the key of many entries.
constexpr size_t kLongestIndexedKey = 64;

const Node* LookupInIndex(const Node& dict, std::string_view key) {
  KeyIndex& index = *dict.key_index;
  if (!index) {
    index.emplace();
    for (size_t i = 0; i < dict.items.size(); i += 2) {
      const auto name = dict.items[i]->AsString();
      if (name && name->size() <= kLongestIndexedKey) (*index)[*name] = dict.items[i + 1];
    }
  }
  const auto found = index->find(key);
  return found != index->end() ? found->second : nullptr;
}

const Node* Lookup(const Node& dict, std::string_view key) {
  if (!dict.is_dict()) return nullptr;
  if (dict.key_index != nullptr && key.size() <= kLongestIndexedKey) {
    return LookupInIndex(dict, key);
  }
  // As in Python, the last of repeated keys counts.
  for (size_t i = dict.items.size(); i >= 2; i -= 2) {
    if (dict.items[i - 2]->AsString() == key) return dict.items[i - 1];
  }
  return nullptr;
}

}  // namespace

std::string_view Node::maker() const {
  return is_object() && callable().kind == Kind::kGlobal ? callable().text : std::string_view();
}

std::string_view Node::maker_name() const { return maker().substr(maker().rfind(':') + 1); }

const Node& Node::operator[](std::string_view key) const {
  const Node* found = Lookup(*this, key);
  if (is_object() && state != nullptr) {
    // The state of a class with slots is a pair: its attributes and its slots.
    for (const Node* part : {state, &state->at(0), &state->at(1)}) {
      if (found == nullptr) found = Lookup(*part, key);
    }
  }
  return found != nullptr ? *found : kAbsent;
}

const Node& Node::at(size_t index) const {
  return is_sequence() && index < items.size() ? *items[index] : kAbsent;
}

std::optional<int64_t> Node::AsInt() const {
  return kind == Kind::kInt ? std::optional(integer) : std::nullopt;
}

std::optional<std::string_view> Node::AsString() const {
  return kind == Kind::kString ? std::optional(text) : std::nullopt;
}

std::optional<Dims> Node::AsDims() const {
  const Node& sequence = maker() == "torch:Size" ? arguments().at(0) : *this;
  if (!sequence.is_sequence() || sequence.items.size() > kMaxRank) return std::nullopt;
  Dims dims;
  dims.reserve(sequence.items.size());
  for (const Node* item : sequence.items) {
    if (item->kind != Kind::kInt) return std::nullopt;
    dims.push_back(item->integer);
  }
  return dims;
}

}  // namespace tensorhaul::pickle
