#include "io/remote/s3/account.h"

#include <algorithm>
#include <cerrno>
#include <mutex>

#include "base/fail.h"
#include "base/text.h"
#include "io/interruption.h"
#include "io/local/local_store.h"
#include "io/remote/per_process.h"
#include "io/remote/s3/command.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

using WallClock = std::chrono::system_clock;

std::string FirstOf(std::initializer_list<std::string> choices) {
  const auto* const found = std::ranges::find_if(choices, std::not_fn(&std::string::empty));
  return found != choices.end() ? *found : "";
}

bool ReadSection(const std::string& path, std::span<const std::string> titles, Profile& profile) {
  const Location file(*MakeLocalStore(), path);
  return file.IsFile() && ParseSection(file.Open()->ReadAll(int64_t{16} << 20), titles, profile);
}

struct KeptKeys {
  std::timed_mutex mutex;
  std::map<std::string, ExpiringKeys> entries;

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
  const std::string config = PathSetting("AWS_CONFIG_FILE", "~/.aws/config");
  const std::string credentials = PathSetting("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
  account.files_ = config + " or " + credentials;
  Profile profile;
  std::vector<std::string> titles = {"profile " + name, "profile \"" + name + '"'};
  if (name == "default") titles.push_back(name);
  const bool is_configured = ReadSection(config, titles, profile);
  if (!ReadSection(credentials, {&name, 1}, profile) && !is_configured &&
      !account.profile_.empty()) {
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
  ExpiringKeys& entry = kept.entries[cache_key()];
  if (WallClock::now() >= entry.renew_at) entry = AskProgram();
  return entry.keys;
}

bool Account::Renew(const AccessKeys& refused) const {
  if (!keys_.id.empty()) return false;
  auto& kept = OfThisProcess<KeptKeys>();
  const auto lock = kept.Lock();
  ExpiringKeys& entry = kept.entries[cache_key()];
  if (entry.keys.id == refused.id && entry.keys.session_token == refused.session_token) {
    entry.renew_at = {};
  }
  return true;
}

ExpiringKeys Account::AskProgram() const {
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
  const std::optional<ExpiringKeys> given = ParsePrintedKeys(result->output, WallClock::now());
  if (!given) FailWithoutKeys(fmt::format("{} printed no JSON", asked));
  if (given->keys.id.empty() || given->keys.secret.empty()) {
    FailWithoutKeys(fmt::format("{} printed no AccessKeyId and SecretAccessKey", asked));
  }
  return *given;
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
