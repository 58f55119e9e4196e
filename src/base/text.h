#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorhaul {

// ASCII only.
std::string Lowercase(std::string_view text);

inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Without white space at either end.
std::string_view Trimmed(std::string_view text);

// Without the password and the signed query, if it is a URL, even a mistyped one.
std::string WithoutSecrets(std::string_view path);

// Nothing unless all of `text` is digits, of a number that fits.
std::optional<int64_t> ParseCount(std::string_view text);

// `text` without `suffix`, or nothing if it does not end so.
std::optional<std::string_view> WithoutSuffix(std::string_view text, std::string_view suffix);

// "1,234".
std::string WithCommas(int64_t number);

// "1 file" or "1,234 files".
std::string Counted(int64_t count, std::string_view noun);

// Bytes in the UTF-8 sequence that non-empty `text` starts with, or 0 if it is invalid.
size_t Utf8SequenceLength(std::string_view text);
bool IsUtf8(std::string_view text);
std::string Latin1ToUtf8(std::string_view bytes);

// Orders runs of digits by value, so that "layers.2" comes before "layers.10".
bool NaturalLess(std::string_view a, std::string_view b);

// Matches all of `text` against a pattern in which `*` is any run of characters, dots included,
// and nothing else is special. Returns what each `*` took; the earlier ones take the least.
std::optional<std::vector<std::string_view>> MatchGlob(std::string_view pattern,
                                                       std::string_view text);

}  // namespace tensorhaul
