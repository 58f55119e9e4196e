#include "io/remote/s3/aws_settings.h"

#include <algorithm>
#include <ctime>
#include <sstream>

#include "base/json.h"
#include "base/text.h"

namespace tensorhaul::io {
namespace {

using std::chrono::system_clock;

std::optional<system_clock::time_point> ParseTime(const std::string& text) {
  std::tm parts{};
  const char* zone = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (zone == nullptr) return std::nullopt;
  std::tm offset{};
  while (*zone == '.' || (*zone >= '0' && *zone <= '9')) ++zone;
  strptime(zone, "%z", &offset);
  // The clock's nanoseconds end in 2262, and keys that never expire may say 9999.
  constexpr std::time_t kLatest = 9'000'000'000;
  return system_clock::from_time_t(
      std::clamp<std::time_t>(timegm(&parts) - offset.tm_gmtoff, 0, kLatest));
}

}  // namespace

bool ParseSection(std::string text, std::span<const std::string> titles, Profile& profile) {
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::istringstream lines(text);
  bool is_there = false;
  bool is_inside = false;
  size_t key_indent = std::string::npos;
  for (std::string whole; std::getline(lines, whole);) {
    const std::string_view line = Trimmed(whole);
    const size_t indent = whole.find_first_not_of(" \t");
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    if (line.starts_with('[')) {
      is_inside = std::ranges::count(titles, Trimmed(line.substr(1, line.find(']') - 1))) > 0;
      is_there = is_there || is_inside;
      key_indent = std::string::npos;
    } else if (const size_t equals = line.find('='); is_inside && indent <= key_indent) {
      key_indent = indent;
      if (equals == std::string_view::npos) continue;
      profile[Lowercase(Trimmed(line.substr(0, equals)))] = Trimmed(line.substr(equals + 1));
    }
  }
  return is_there;
}

std::optional<ExpiringKeys> ParsePrintedKeys(std::string_view text, system_clock::time_point now) {
  Json given;
  try {
    given = Json::Parse(text, "");
  } catch (const Error&) {
    // The parser's message might quote a secret.
    return std::nullopt;
  }
  const auto field = [&](std::string_view key) {
    return std::string(given[key].AsString().value_or(""));
  };
  auto renew_at = system_clock::time_point::max();
  if (const auto expiry = ParseTime(field("Expiration"))) {
    renew_at =
        *expiry - std::min<system_clock::duration>(std::chrono::minutes(15), (*expiry - now) / 2);
  }
  return ExpiringKeys{{field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")},
                      renew_at};
}

}  // namespace tensorhaul::io
