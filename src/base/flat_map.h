#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace tensorhaul {

// A hash map that only grows, for the maps that have an entry per tensor. There std::unordered_map
// spends most of the time of opening a large checkpoint on cache misses and allocations.
// Adding an entry invalidates pointers to the others.
template <typename Key, typename Value>
class FlatMap {
 public:
  explicit FlatMap(size_t expected_size = 0) {
    entries_.reserve(expected_size);
    Rehash(expected_size);
  }

  size_t size() const { return entries_.size(); }

  // Null if the key is absent.
  const Value* Find(const Key& key) const {
    const Slot& slot = slots_[Probe(key, Hash(key))];
    return slot.entry == 0 ? nullptr : &entries_[slot.entry - 1].second;
  }

  // The key's value, and whether it is `value`, which is added only if the key was absent.
  std::pair<Value*, bool> Insert(const Key& key, Value value) {
    if (2 * size() >= slots_.size()) Rehash(2 * size());
    const uint32_t hash = Hash(key);
    Slot& slot = slots_[Probe(key, hash)];
    const bool is_new = slot.entry == 0;
    if (is_new) {
      entries_.emplace_back(key, std::move(value));
      slot = {hash, static_cast<uint32_t>(entries_.size())};
    }
    return {&entries_[slot.entry - 1].second, is_new};
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    uint32_t entry = 0;  // One past the index; 0 if the slot is free.
  };

  // Mixed, since the standard hash of a pointer is its address.
  static uint32_t Hash(const Key& key) {
    return (uint64_t{std::hash<Key>()(key)} * 0x9E3779B97F4A7C15) >> 32;
  }

  // The key's slot, or the free one where it would go.
  size_t Probe(const Key& key, uint32_t hash) const {
    for (size_t at = hash;; ++at) {
      at &= slots_.size() - 1;
      const Slot& slot = slots_[at];
      if (slot.entry == 0 || (slot.hash == hash && entries_[slot.entry - 1].first == key))
        return at;
    }
  }

  void Rehash(size_t room) {
    const std::vector<Slot> old =
        std::exchange(slots_, std::vector<Slot>(std::bit_ceil((2 * room) + 2)));
    for (const Slot& slot : old) {
      if (slot.entry != 0) slots_[Probe(entries_[slot.entry - 1].first, slot.hash)] = slot;
    }
  }

  std::vector<std::pair<Key, Value>> entries_;
  std::vector<Slot> slots_;
};

}  // namespace tensorhaul
