#include "io/remote/s3/account.h"

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <mutex>
#include <sstream>

#include "base/fail.h"
#include "base/json.h"
#include "base/text.h"
#include "io/interruption.h"
#include "io/local/local_store.h"
#include "io/remote/per_process.h"
#include "io/remote/s3/command.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

using WallClock = std::chrono::system_clock;
using Profile = std::map<std::string, std::string>;

std::string FirstOf(std::initializer_list<std::string> choices) {
  const auto* const found = std::ranges::find_if(choices, std::not_fn(&std::string::empty));
  return found != choices.end() ? *found : "";
}

std::string AwsFile(const char* setting, std::string_view name) {
  const std::string path = FirstOf({Setting(setting), fmt::format("~/.aws/{}", name)});
  return path.starts_with("~/") ? Setting("HOME") + path.substr(1) : path;
}

// Adds the keys of one section of an INI file, and returns whether it is there. The lines under a
// key such as "s3 =" are left out.
bool ReadSection(const std::string& path, std::initializer_list<std::string> titles,
                 Profile& profile) {
  const Location file(*MakeLocalStore(), path);
  if (!file.IsFile()) return false;
  std::string text = file.Open()->ReadAll(int64_t{16} << 20);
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

std::optional<WallClock::time_point> ParseTime(const std::string& text) {
  std::tm parts{};
  const char* zone = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (zone == nullptr) return std::nullopt;
  std::tm offset{};
  while (*zone == '.' || (*zone >= '0' && *zone <= '9')) ++zone;
  strptime(zone, "%z", &offset);
  return WallClock::from_time_t(timegm(&parts) - offset.tm_gmtoff);
}

struct KeptKeys {
  struct Entry {
    AccessKeys keys;
    WallClock::time_point renew_at;
  };
  std::timed_mutex mutex;
  std::map<std::string, Entry> entries;

  // The thread that holds it may be waiting for a program.
  std::unique_lock<std::timed_mutex> Lock() {
    std::unique_lock lock(mutex, std::defer_lock);
    while (!lock.try_lock_until(WallClock::now() + std::chrono::milliseconds(20)))
      PollWhileWaiting();
    return lock;
  }
};

void CheckPair(const AccessKeys& keys, const std::string& url, std::string_view where) {
  if (keys.id.empty() == keys.secret.empty()) return;
  Fail(ErrorKind::kInvalidArgument, url, "{} has only one of the key's ID and its secret", where);
}

}  // namespace

Account Account::OfAmazon(const std::string& url) {
  Account account;
  account.url_ = url;
  account.profile_ = FirstOf({Setting("AWS_PROFILE"), Setting("AWS_DEFAULT_PROFILE")});
  const std::string name = FirstOf({account.profile_, "default"});
  const std::string config = AwsFile("AWS_CONFIG_FILE", "config");
  const std::string credentials = AwsFile("AWS_SHARED_CREDENTIALS_FILE", "credentials");
  account.files_ = config + " or " + credentials;
  Profile profile;
  const bool is_configured = ReadSection(
      config, {"profile " + name, "profile \"" + name + '"', name == "default" ? name : "["},
      profile);
  if (!ReadSection(credentials, {name}, profile) && !is_configured && !account.profile_.empty()) {
    Fail(ErrorKind::kInvalidArgument, url, "AWS_PROFILE is {}, which is not in {}", Quoted(name),
         Printable(account.files_));
  }
  account.endpoint_ = FirstOf(
      {Setting("AWS_ENDPOINT_URL_S3"), Setting("AWS_ENDPOINT_URL"), profile["endpoint_url"]});
  if (account.endpoint_.empty() && !profile["services"].empty()) {
    // Our keys must not go to AWS if they are meant for another host.
    Fail(ErrorKind::kUnsupported, url,
         "the profile names its endpoints in a services section; set AWS_ENDPOINT_URL_S3");
  }
  account.region_ = FirstOf(
      {Setting("AWS_REGION"), Setting("AWS_DEFAULT_REGION"), profile["region"], "us-east-1"});
  account.is_anonymous_ = IsSwitchedOn("AWS_NO_SIGN_REQUEST");
  account.keys_ = {Setting("AWS_ACCESS_KEY_ID"), Setting("AWS_SECRET_ACCESS_KEY"),
                   Setting("AWS_SESSION_TOKEN")};
  CheckPair(account.keys_, url, "the environment");
  // A role comes before a profile's own keys, which may be only the means to assume it.
  const bool has_role = !profile["role_arn"].empty() || !profile["sso_account_id"].empty() ||
                        !Setting("AWS_WEB_IDENTITY_TOKEN_FILE").empty();
  if (!account.keys_.id.empty() || has_role) return account;
  account.keys_ = {profile["aws_access_key_id"], profile["aws_secret_access_key"],
                   profile["aws_session_token"]};
  CheckPair(account.keys_, url, "the profile");
  account.process_ = profile["credential_process"];
  return account;
}

// AWS's keys and tokens are never sent to Google.
Account Account::OfGoogle(const std::string& url) {
  Account account;
  account.url_ = url;
  account.is_google_ = true;
  account.endpoint_ = FirstOf({Setting("GS_ENDPOINT_URL"), "https://storage.googleapis.com"});
  account.region_ = "auto";
  account.is_anonymous_ = IsSwitchedOn("GS_NO_SIGN_REQUEST");
  account.keys_ = {Setting("GS_ACCESS_KEY_ID"), Setting("GS_SECRET_ACCESS_KEY")};
  CheckPair(account.keys_, url, "the environment");
  return account;
}

std::optional<AccessKeys> Account::Keys() const {
  if (is_anonymous_) return std::nullopt;
  if (!keys_.id.empty()) return keys_;
  if (is_google_) FailWithoutKeys("Google's S3 interface takes a service account's HMAC keys");
  auto& kept = OfThisProcess<KeptKeys>();
  const auto lock = kept.Lock();
  KeptKeys::Entry& entry = kept.entries[cache_key()];
  if (WallClock::now() >= entry.renew_at) entry.keys = AskProgram(entry.renew_at);
  return entry.keys;
}

bool Account::Renew(const AccessKeys& refused) const {
  if (!keys_.id.empty()) return false;
  auto& kept = OfThisProcess<KeptKeys>();
  const auto lock = kept.Lock();
  KeptKeys::Entry& entry = kept.entries[cache_key()];
  if (entry.keys.id == refused.id && entry.keys.session_token == refused.session_token) {
    entry.renew_at = {};
  }
  return true;
}

AccessKeys Account::AskProgram(WallClock::time_point& renew_at) const {
  std::vector<std::string> command = KeyCommandOfHost();
  std::string_view asked = "botocore";
  if (!process_.empty()) {
    command = {"/bin/sh", "-c", process_};
    asked = "the profile's credential_process";
  } else if (command.empty()) {
    command = {"aws", "configure", "export-credentials", "--format", "process"};
    asked = "`aws configure export-credentials`";
  }
  const std::optional<CommandResult> result = RunCommand(std::move(command));
  if (!result) FailWithoutKeys("roles, SSO and instances need the AWS CLI, or botocore in Python");
  if (!result->succeeded) {
    const std::string_view errors = Trimmed(result->errors);
    FailWithoutKeys(
        fmt::format("{} failed: {}", asked, Quoted(errors.substr(errors.rfind('\n') + 1))));
  }
  Json given;
  try {
    given = Json::Parse(result->output, "");
  } catch (const Error&) {
    // The parser's message might quote a secret.
    FailWithoutKeys(fmt::format("{} printed no JSON", asked));
  }
  const auto text = [&](std::string_view key) {
    return std::string(given[key].AsString().value_or(""));
  };
  AccessKeys keys{text("AccessKeyId"), text("SecretAccessKey"), text("SessionToken")};
  if (keys.id.empty() || keys.secret.empty()) {
    FailWithoutKeys(fmt::format("{} printed no AccessKeyId and SecretAccessKey", asked));
  }
  renew_at = WallClock::time_point::max();
  if (const auto expiry = ParseTime(text("Expiration"))) {
    const WallClock::duration life = *expiry - WallClock::now();
    renew_at = *expiry - std::min<WallClock::duration>(std::chrono::minutes(15), life / 2);
  }
  return keys;
}

void Account::FailWithoutKeys(std::string_view cause) const {
  throw Error(ErrorKind::kUnsupported, url_,
              fmt::format("there are no keys for this URL ({0}); set {1}_ACCESS_KEY_ID and "
                          "{1}_SECRET_ACCESS_KEY, or "
                          "{1}_NO_SIGN_REQUEST=1 to download from a public bucket",
                          cause, is_google_ ? "GS" : "AWS"),
              EACCES);
}

}  // namespace tensorhaul::io
