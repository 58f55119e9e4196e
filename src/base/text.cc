#include "base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "tensorhaul/job.h"

namespace tensorhaul {
namespace {

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

// Removes the run of digits that `text` starts with, and returns it without leading zeros.
std::string_view TakeNumber(std::string_view& text) {
  size_t end = 0;
  while (end < text.size() && IsDigit(text[end])) ++end;
  std::string_view number = text.substr(0, end);
  text.remove_prefix(end);
  while (number.starts_with('0')) number.remove_prefix(1);
  return number;
}

}  // namespace

std::string Lowercase(std::string_view text) {
  std::string out(text);
  for (char& c : out) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return out;
}

std::string_view Trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string WithoutSecrets(std::string_view path) {
  const size_t scheme_end = path.find(":/");
  if (scheme_end == std::string_view::npos) return std::string(path);
  if (const size_t query = path.find('?', scheme_end);
      path.find('=', query) != std::string_view::npos) {
    path = path.substr(0, query);
  }
  const size_t host = std::min(path.find_first_not_of('/', scheme_end + 1), path.size());
  const size_t at = path.substr(host, path.find('/', host) - host).rfind('@');
  return std::string(path.substr(0, host)).append(path.substr(host + (at + 1)));
}

std::optional<int64_t> ParseCount(std::string_view text) {
  int64_t count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  const bool is_count = error == std::errc() && end == text.end() && !text.starts_with('-');
  return is_count ? std::optional(count) : std::nullopt;
}

std::optional<std::string_view> WithoutSuffix(std::string_view text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return std::nullopt;
  return text.substr(0, text.size() - suffix.size());
}

std::string WithCommas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > (number < 0 ? 1 : 0); at -= 3) digits.insert(at, ",");
  return digits;
}

std::string Counted(int64_t count, std::string_view noun) {
  return WithCommas(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

size_t Utf8SequenceLength(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return 1;
  if (first < 0xC2 || first > 0xF4) return 0;
  const size_t length = size_t{2} + (first >= 0xE0 ? 1 : 0) + (first >= 0xF0 ? 1 : 0);
  if (text.size() < length) return 0;
  uint32_t point = first & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xC0) != 0x80) return 0;
    point = (point << 6) | (next & 0x3FU);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  return point < kSmallest[length] || point > 0x10FFFF || surrogate ? 0 : length;
}

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = Utf8SequenceLength(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string Latin1ToUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (const char c : bytes) {
    const auto byte = static_cast<uint8_t>(c);
    if (byte >= 0x80) text += static_cast<char>(0xC0 | (byte >> 6));
    text += byte >= 0x80 ? static_cast<char>(byte & 0xBF) : c;
  }
  return text;
}

bool NaturalLess(std::string_view a, std::string_view b) {
  const std::string_view whole_a = a;
  const std::string_view whole_b = b;
  while (!a.empty() && !b.empty()) {
    if (IsDigit(a[0]) && IsDigit(b[0])) {
      const std::string_view x = TakeNumber(a);
      const std::string_view y = TakeNumber(b);
      if (x != y) return x.size() != y.size() ? x.size() < y.size() : x < y;
    } else {
      if (a[0] != b[0]) return static_cast<unsigned char>(a[0]) < static_cast<unsigned char>(b[0]);
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.empty() && b.empty() ? whole_a < whole_b : a.empty();
}

std::optional<std::vector<std::string_view>> MatchGlob(std::string_view pattern,
                                                       std::string_view text) {
  std::vector<std::string_view> captures;
  size_t star = pattern.find('*');
  if (star == std::string_view::npos) {
    return pattern == text ? std::optional(captures) : std::nullopt;
  }
  if (!text.starts_with(pattern.substr(0, star))) return std::nullopt;
  text.remove_prefix(star);
  pattern.remove_prefix(star + 1);
  // Taking each literal piece at its first occurrence never loses a match, so nothing backtracks.
  while ((star = pattern.find('*')) != std::string_view::npos) {
    const size_t at = text.find(pattern.substr(0, star));
    if (at == std::string_view::npos) return std::nullopt;
    captures.push_back(text.substr(0, at));
    text.remove_prefix(at + star);
    pattern.remove_prefix(star + 1);
  }
  const auto last = WithoutSuffix(text, pattern);
  if (!last) return std::nullopt;
  captures.push_back(*last);
  return captures;
}

int64_t ParseSize(std::string_view text) {
  std::string lower = Lowercase(text);
  std::erase(lower, ' ');
  double number = 0;
  const auto parsed = std::from_chars(lower.data(), lower.data() + lower.size(), number);
  std::string_view unit(parsed.ptr, lower.data() + lower.size());
  unit = WithoutSuffix(unit, "b").value_or(unit);
  if (const size_t power = std::string_view("kmgt").find(unit.empty() ? '?' : unit[0]);
      power != std::string_view::npos) {
    const bool binary = unit.substr(1) == "i";
    number *= std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power + 1));
    unit.remove_prefix(binary ? 2 : 1);
  }
  const bool in_range = number >= 1 && number < 9e18;
  if (parsed.ec != std::errc() || !unit.empty() || !in_range) {
    Fail(ErrorKind::kInvalidArgument, "", "{} is not a size; write it like 500MB, 5GB or 2GiB",
         Quoted(text));
  }
  return std::llround(number);
}

std::string FormatSize(int64_t bytes) {
  constexpr std::array<std::string_view, 6> kUnits = {"B", "kB", "MB", "GB", "TB", "PB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 999.5 && unit + 1 < kUnits.size(); ++unit) size /= 1000;
  return fmt::format("{:.3g} {}", size, kUnits[unit]);
}

}  // namespace tensorhaul
