#include "model/lora/base_weights.h"

#include "base/fail.h"
#include "model/wrappers.h"

namespace tensorhaul::model {
namespace {

using views::LogicalTensor;

// Without the components that only say where the language model hangs.
std::string LooseName(std::string_view name) {
  std::string loose = Unwrapped(name);
  for (const std::string_view part : {"model.", "language_model.", "transformer."}) {
    loose = WithoutPart(std::move(loose), part);
  }
  if (loose == "embed_out.weight") return "lm_head.weight";
  constexpr std::string_view kOldMoe = ".block_sparse_moe.";
  if (const size_t at = loose.find(kOldMoe); at != std::string::npos)
    loose.replace(at, kOldMoe.size(), ".mlp.");
  return loose;
}

[[noreturn]] void FailTwo(const std::string& name, const LogicalTensor& a, const LogicalTensor& b) {
  Fail(ErrorKind::kAmbiguous, "",
       "its {} could be for the base's {} or {}; choose one with --select (select= in Python)",
       Quoted(name), Quoted(a.name), Quoted(b.name));
}

template <typename Index>
LogicalTensor* OnlyUnder(const Index& index, const std::string& key, const std::string& name) {
  const auto found = index.find(key);
  if (found == index.end() || found->second.empty()) return nullptr;
  if (found->second.size() > 1) FailTwo(name, *found->second[0], *found->second[1]);
  return found->second[0];
}

}  // namespace

BaseWeights::BaseWeights(std::vector<LogicalTensor> tensors) {
  for (LogicalTensor& tensor : tensors) Add(std::move(tensor));
}

LogicalTensor& BaseWeights::Add(LogicalTensor tensor) {
  LogicalTensor& added = tensors_.emplace_back(std::move(tensor));
  by_name_[added.name].push_back(&added);
  if (!by_loose_name_.empty()) IndexLoosely(added);
  return added;
}

void BaseWeights::IndexLoosely(LogicalTensor& tensor) {
  // A run keeps its model under a key or two, such as "state_dict".
  constexpr int kMostKeys = 2;
  const std::string loose = LooseName(tensor.name);
  by_loose_name_[loose].push_back(&tensor);
  size_t dot = loose.find('.');
  for (int i = 0; i < kMostKeys && dot != std::string::npos; ++i, dot = loose.find('.', dot + 1)) {
    by_ending_[loose.substr(dot + 1)].push_back(&tensor);
  }
}

LogicalTensor* BaseWeights::Find(const std::string& name) {
  if (LogicalTensor* const same = OnlyUnder(by_name_, name, name)) return same;
  if (by_loose_name_.empty()) {
    for (LogicalTensor& tensor : tensors_) IndexLoosely(tensor);
  }
  const std::string loose = LooseName(name);
  if (LogicalTensor* const moved = OnlyUnder(by_loose_name_, loose, name)) {
    // A run may hold the model under "model", and its average under another key.
    for (const LogicalTensor* other : by_ending_[loose]) {
      if (other->name.ends_with('.' + name) && moved->name.ends_with('.' + name))
        FailTwo(name, *moved, *other);
    }
    return moved;
  }
  if (LogicalTensor* const inner = OnlyUnder(by_ending_, loose, name)) return inner;
  // A model without a head is saved without its prefix, such as "bert".
  const std::string rest = name.substr(name.find('.') + 1);
  return rest.find('.') != std::string::npos ? OnlyUnder(by_name_, rest, name) : nullptr;
}

}  // namespace tensorhaul::model
