#include "model/layouts/apply.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "model/experts.h"
#include "model/layouts/sizes.h"
#include "model/renaming.h"
#include "model/wrappers.h"
#include "views/arrange.h"

namespace tensorhaul::model {
namespace {

using views::LogicalTensor;
using Numbers = NamePattern::Numbers;

int64_t SizeOrFail(const std::string& word, const Json& config) {
  if (const std::optional<int64_t> size = SizeNamed(word, config)) return *size;
  Fail(ErrorKind::kInvalidArgument, "",
       "{} is no positive number, and the config gives no such size", Quoted(word));
}

[[noreturn]] void FailRows(const LogicalTensor& tensor, std::string_view wanted) {
  Fail(ErrorKind::kInvalidArgument, "",
       "tensor {} has shape {} where {}; is the config this model's?", Quoted(tensor.name),
       FormatDims(tensor.shape), wanted);
}

void CheckHoldsValues(const LogicalTensor& tensor) {
  if (!tensor.is_stored_form()) return;
  Fail(ErrorKind::kUnsupported, "", "tensor {} is quantized, and a layout needs it dequantized",
       Quoted(tensor.name));
}

Dims RowsOfPieces(const LayoutRule& rule, const LogicalTensor& tensor, const Json& config) {
  const int64_t rows = tensor.shape.empty() ? -1 : tensor.shape[0];
  Dims sizes;
  int64_t left = rows;
  for (const LayoutRule::Piece& piece : rule.to) {
    sizes.push_back(piece.size.empty() ? rows / std::ssize(rule.to)
                                       : SizeOrFail(piece.size, config));
    left = std::max<int64_t>(left, -1) - sizes.back();
  }
  if (rows < 0 || left != 0) FailRows(tensor, "its rows are to be cut into " + FormatDims(sizes));
  return sizes;
}

void AddPieces(const LayoutRule& rule, LogicalTensor tensor, const Numbers& numbers,
               const Json& config, std::vector<LogicalTensor>& made) {
  if (!rule.rows.empty()) {
    const int64_t rows = SizeOrFail(rule.rows, config);
    if (tensor.shape.empty() || tensor.shape[0] < rows) {
      FailRows(tensor, fmt::format("{} is {}", Printable(rule.rows), rows));
    }
    tensor = views::Narrowed(std::move(tensor), 0, 0, rows);
  }
  for (const Rearrangement& view : rule.views) tensor = view.Apply(std::move(tensor), config);
  const bool is_whole = rule.to.size() == 1 && rule.to[0].size.empty();
  const Dims sizes = is_whole ? Dims{0} : RowsOfPieces(rule, tensor, config);
  int64_t start = 0;
  for (size_t i = 0; i < rule.to.size(); start += sizes[i++]) {
    LogicalTensor piece = is_whole ? tensor : views::Narrowed(tensor, 0, start, start + sizes[i]);
    for (const Rearrangement& view : rule.to[i].views) piece = view.Apply(std::move(piece), config);
    piece.name = rule.to[i].name.Spell(numbers);
    made.push_back(std::move(piece));
  }
}

void Unstack(const LayoutRule& rule, std::span<const std::string> words, LogicalTensor tensor,
             Numbers& numbers, const Json& config, std::vector<LogicalTensor>& made) {
  if (words.empty()) {
    AddPieces(rule, std::move(tensor), numbers, config, made);
    return;
  }
  if (tensor.shape.empty() || ElementCount(tensor.shape) == 0 ||
      tensor.shape[0] > kMaxTensors - std::ssize(made)) {
    FailRows(tensor, "it is to be unstacked by " + Quoted(words[0]));
  }
  for (int64_t i = 0; i < tensor.shape[0]; ++i) {
    numbers[words[0]] = i;
    Unstack(rule, words.subspan(1), views::Indexed(tensor, 0, i), numbers, config, made);
  }
}

void CheckResults(const LayoutTable& table, const Json& config,
                  std::span<const LogicalTensor> made) {
  std::unordered_set<std::string_view> names;
  for (const LogicalTensor& tensor : made) {
    if (names.insert(tensor.name).second) continue;
    Fail(ErrorKind::kAmbiguous, "", "two tensors would be named {}", Quoted(tensor.name));
  }
  for (const std::string& glob : table.needs) {
    if (std::ranges::any_of(names, [&](auto name) { return MatchGlob(glob, name).has_value(); }))
      continue;
    Fail(ErrorKind::kInvalidArgument, "",
         "nothing gives {}, which a model of type {} has; is the config this model's?",
         Quoted(glob), Quoted(ModelType(config)));
  }
}

LogicalTensor Zeros(const ListedTensor& like) {
  static constexpr float kZero = 0;
  return LogicalTensor::Of(std::make_shared<const StoredTensor>(StoredTensor::InMemory(
      like.name, {&kZero, DType::kF32, like.shape, Dims(like.shape.size(), 0)})));
}

// Puts a framework's tensors together again.
class Assembly {
 public:
  Assembly(std::span<const LogicalTensor> tensors, const Json& config)
      : config_(config), experts_(tensors, {}) {
    for (const LogicalTensor& tensor : tensors) by_name_[Unwrapped(tensor.name)] = &tensor;
    const auto embedding = by_name_.find("model.embed_tokens.weight");
    if (TiesHead(config) && embedding != by_name_.end()) {
      by_name_.emplace("lm_head.weight", embedding->second);
    }
  }

  bool has_used(const LogicalTensor& tensor) const { return used_.contains(&tensor); }

  // Nothing if a piece is missing. Too few of a stack show in the result's shape.
  std::optional<LogicalTensor> Stack(const LayoutRule& rule, std::span<const std::string> words,
                                     Numbers& numbers) {
    if (words.empty()) return Join(rule, numbers);
    std::vector<LogicalTensor> members;
    for (numbers[words[0]] = 0;; ++numbers[words[0]]) {
      std::optional<LogicalTensor> member = Stack(rule, words.subspan(1), numbers);
      if (!member) break;
      members.push_back(std::move(*member));
    }
    if (members.empty()) return std::nullopt;
    std::vector<const LogicalTensor*> pointers;
    pointers.reserve(members.size());
    for (const LogicalTensor& member : members) pointers.push_back(&member);
    return views::Stacked(members[0].name, pointers, 0);
  }

 private:
  std::optional<LogicalTensor> Find(const std::string& name) {
    if (const auto found = by_name_.find(name); found != by_name_.end()) {
      used_.insert(found->second);
      return *found->second;
    }
    const std::optional<ExpertName> expert = ExpertName::Parse(name);
    std::optional<Experts::Made> made = expert ? experts_.Make(*expert) : std::nullopt;
    if (!made) return std::nullopt;
    used_.insert(made->from.begin(), made->from.end());
    return std::move(made->tensor);
  }

  LogicalTensor Undo(const std::vector<Rearrangement>& views, LogicalTensor tensor) const {
    for (const Rearrangement& view : std::views::reverse(views)) {
      tensor = view.Reversed().Apply(std::move(tensor), config_);
    }
    return tensor;
  }

  std::optional<LogicalTensor> Join(const LayoutRule& rule, const Numbers& numbers) {
    std::vector<LogicalTensor> pieces;
    for (const LayoutRule::Piece& piece : rule.to) {
      std::optional<LogicalTensor> found = Find(piece.name.Spell(numbers));
      if (!found) return std::nullopt;
      CheckHoldsValues(*found);
      pieces.push_back(Undo(piece.views, std::move(*found)));
      if (rule.to.size() > 1 && pieces.back().shape.empty())
        FailRows(pieces.back(), "it is to have rows");
    }
    const std::string name = pieces[0].name;
    return Undo(rule.views, views::Concatenated(name, std::move(pieces), 0));
  }

  const Json& config_;
  Experts experts_;
  std::unordered_map<std::string, const LogicalTensor*> by_name_;
  std::unordered_set<const LogicalTensor*> used_;
};

}  // namespace

const LayoutRule* RuleFor(const LayoutTable& table, std::string_view name) {
  const std::string plain = Unwrapped(name);
  const auto rule = std::ranges::find_if(
      table.rules, [&](const LayoutRule& one) { return one.from.Match(plain).has_value(); });
  return rule != table.rules.end() ? &*rule : nullptr;
}

LaidOut ApplyLayout(const LayoutTable& table, const Json& config,
                    std::vector<LogicalTensor> tensors) {
  LaidOut result;
  for (LogicalTensor& tensor : tensors) {
    const std::string name = Unwrapped(tensor.name);
    if (const LayoutRule* const rule = RuleFor(table, name)) {
      CheckHoldsValues(tensor);
      Numbers numbers = rule->from.Match(name).value_or(Numbers());
      Unstack(*rule, rule->StackedWords(), std::move(tensor), numbers, config, result.made);
    } else if (MatchesAny(table.drop, name)) {
      result.dropped.push_back(std::move(tensor));
    } else {
      (MatchesAny(table.drop_if_zero, name) ? result.dropped_if_zero : result.unused)
          .push_back(std::move(tensor));
    }
  }
  CheckResults(table, config, result.made);
  return result;
}

LaidOut ApplyLayoutBackwards(const LayoutTable& table, const Json& config,
                             std::span<const LogicalTensor> tensors, const Listing& wanted) {
  LaidOut result;
  Assembly assembly(tensors, config);
  std::unordered_set<std::string> names;
  for (const ListedTensor& one : wanted) {
    const std::string name = Unwrapped(one.name);
    std::optional<LogicalTensor> made;
    if (const LayoutRule* const rule = RuleFor(table, name)) {
      Numbers numbers = rule->from.Match(name).value_or(Numbers());
      made = assembly.Stack(*rule, rule->StackedWords(), numbers);
    } else if (MatchesAny(table.drop_if_zero, name)) {
      made = Zeros(one);
    }
    if (made && names.insert(one.name).second)
      result.made.emplace_back(std::move(*made)).name = one.name;
  }
  for (const LogicalTensor& tensor : tensors) {
    if (!assembly.has_used(tensor) && !names.contains(tensor.name)) result.unused.push_back(tensor);
  }
  return result;
}

}  // namespace tensorhaul::model
