#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorhaul::model {

// A tensor's name in which words in braces stand for numbers: "layers.{layer}.norm.weight".
class NamePattern {
 public:
  using Numbers = std::map<std::string, int64_t, std::less<>>;

  // Throws an Error without a path if a brace is not closed.
  explicit NamePattern(std::string_view text);

  const std::vector<std::string>& words() const { return words_; }
  std::optional<Numbers> Match(std::string_view name) const;
  // There must be a number for each word.
  std::string Spell(const Numbers& numbers) const;

 private:
  std::vector<std::string> texts_;  // Those around the words, so one more.
  std::vector<std::string> words_;
};

}  // namespace tensorhaul::model
