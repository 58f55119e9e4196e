#include "model/layouts/name_pattern.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::model {

NamePattern::NamePattern(std::string_view text) {
  std::string_view rest = text;
  for (size_t open = 0; (open = rest.find('{')) != std::string_view::npos;) {
    const size_t close = rest.find('}', open);
    const std::string_view word = rest.substr(open + 1, close - open - 1);
    if (close == std::string_view::npos || std::ranges::count(words_, word) > 0) {
      Fail(ErrorKind::kInvalidArgument, "", "the name {} lacks a '}}', or has a word twice",
           Quoted(text));
    }
    texts_.emplace_back(rest.substr(0, open));
    words_.emplace_back(word);
    rest.remove_prefix(close + 1);
  }
  texts_.emplace_back(rest);
}

std::optional<NamePattern::Numbers> NamePattern::Match(std::string_view name) const {
  if (!name.ends_with(texts_.back())) return std::nullopt;
  Numbers numbers;
  for (size_t i = 0; i < words_.size(); ++i) {
    if (!name.starts_with(texts_[i])) return std::nullopt;
    name.remove_prefix(texts_[i].size());
    const std::string_view digits = name.substr(0, name.find_first_not_of("0123456789"));
    const std::optional<int64_t> number = ParseCount(digits);
    if (!number) return std::nullopt;
    numbers[words_[i]] = *number;
    name.remove_prefix(digits.size());
  }
  return name == texts_.back() ? std::optional(std::move(numbers)) : std::nullopt;
}

std::string NamePattern::Spell(const Numbers& numbers) const {
  std::string name = texts_[0];
  for (size_t i = 0; i < words_.size(); ++i) {
    name += std::to_string(numbers.at(words_[i])) + texts_[i + 1];
  }
  return name;
}

}  // namespace tensorhaul::model
