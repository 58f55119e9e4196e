#include "io/remote_settings.h"

#include <cstdlib>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::io {
namespace {

int64_t NumberSetting(const char* name, int64_t usual, int64_t most) {
  const std::string text = Setting(name);
  const int64_t number = text.empty() ? usual : ParseCount(text).value_or(0);
  if (number < 1 || number > most) {
    Fail(ErrorKind::kInvalidArgument, "", "{} must be a whole number from 1 to {}, not {}", name,
         most, Quoted(text));
  }
  return number;
}

}  // namespace

std::string Setting(const char* name) {
  const char* const text = std::getenv(name);
  return std::string(Trimmed(text != nullptr ? text : ""));
}

std::string PathSetting(const char* name, const std::string& usual) {
  std::string path = Setting(name);
  if (path.empty()) path = usual;
  return path.starts_with("~/") ? Setting("HOME") + path.substr(1) : path;
}

bool IsSwitchedOn(const char* name) {
  const std::string text = Lowercase(Setting(name));
  return text == "1" || text == "true" || text == "yes" || text == "on";
}

int64_t RequestsInFlight() { return NumberSetting("TENSORHAUL_REQUESTS", 32, 256); }

int64_t MostAttempts() { return NumberSetting("TENSORHAUL_ATTEMPTS", 10, 1000); }

std::chrono::seconds PatienceWithSilence() {
  return std::chrono::seconds(NumberSetting("TENSORHAUL_TIMEOUT", 30, 86'400));
}

std::vector<std::string>& KeyCommandOfHost() {
  // Never destroyed: a save may still run while the process exits.
  static auto* const command = new std::vector<std::string>;
  return *command;
}

}  // namespace tensorhaul::io
