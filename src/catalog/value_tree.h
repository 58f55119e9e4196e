#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensorhaul/value.h"

// The rules that tie a tree of values to the flat, dotted names of its tensors.
namespace tensorhaul {

inline constexpr int kMaxTreeDepth = 400;
inline constexpr size_t kMaxNameBytes = 4096;

// "a.b", or just the name under an empty path.
std::string JoinPath(std::string_view path, std::string_view name);

// Whether a dict key is a string, a number, a Boolean or None.
bool HasSpelling(const Value& key);

// A dict key as Python's str() shows it; "#position" for one that has no spelling.
std::string KeyName(const Value& key, size_t position);

// Calls `visit` with each tensor and its dotted path below `path`. A module's own dicts are left
// out of paths, so that a pickled module gives the names of its state dict. Throws if the tree is
// malformed or too deep.
void VisitTensors(Value& tree, const std::string& path,
                  const std::function<void(Value& tensor, const std::string& path)>& visit);

// The keys and values of a dict, or of an instance of a subclass of dict; else null.
const std::vector<Value>* EntriesOf(const Value& value);

// What a dict has under a key that is a string; None if nothing, or if it is no dict.
const Value& EntryOf(const Value& dict, std::string_view key);

bool HoldsTensor(const Value& tree);

// Hands out each name once. Keys may hold dots, so two paths can be spelled alike: the second
// becomes "name#2".
class UniqueNames {
 public:
  std::string Claim(const std::string& path, const std::string& file,
                    std::vector<std::string>& warnings);

 private:
  std::unordered_map<std::string, int64_t> uses_;
};

// The part of `tree` at a dotted path, with that prefix taken off its tensors' names. Keys that
// hold dots are cut where needed. An empty dict if nothing is there.
Value SelectSubtree(const Value& tree, const std::string& path);

// Changes `tree` so that it holds exactly these tensors. Others are removed, along with the dicts
// that this empties; new ones go into the deepest dict whose path they continue.
void KeepTensors(Value& tree, std::span<const std::string> names);

// Call before KeepTensors: warns of the other values that it will drop, or leave behind, to give
// tensors new names.
void WarnOfStrandedValues(Value& tree, std::span<const std::string> names,
                          std::vector<std::string>& warnings);

// The paths of the largest parts of `tree` that hold something, but no tensor.
std::vector<std::string> PathsOfPlainValues(const Value& tree);

}  // namespace tensorhaul
