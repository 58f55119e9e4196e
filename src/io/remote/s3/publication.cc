#include "io/remote/s3/publication.h"

#include <algorithm>
#include <chrono>
#include <deque>

#include "io/interruption.h"

namespace tensorhaul::io {

void CleanUpBriefly(const std::function<void()>& clean_up) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  try {
    const ScopedPoll poll([&] {
      if (std::chrono::steady_clock::now() > deadline) Fail(ErrorKind::kCancelled, "", "cancelled");
    });
    clean_up();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // What stays is hidden, and the first error is the one to report.
  }
}

// A write whose answer was lost is refused when it is repeated, since it has succeeded. libcurl
// may repeat it unasked.
bool Publication::IsOurs(const std::string& path) const {
  const HttpResponse answer = Perform(bucket_.CallFor({"HEAD", path}));
  if (answer.status >= 500) throw bucket_.Explain(bucket_.root() + path, "read it", answer);
  return answer.header(kOutputHeader) == output_;
}

bool Publication::Overwrites(std::span<const Step> steps) {
  return std::ranges::any_of(steps, [](const Step& step) { return step.replaces.has_value(); });
}

void Publication::FailOvertaken() const {
  Fail(ErrorKind::kExists, key_,
       "another run wrote this at the same time, so this output was given up");
}

std::optional<std::string> Publication::SeenAt(const std::string& path) const {
  const size_t start = path.rfind('/') + 1;
  const auto listing = store_.ListingAt(path.substr(0, start));
  const auto found = listing->files.find(path.substr(start));
  return found != listing->files.end() ? std::optional(found->second.etag) : std::nullopt;
}

void Publication::CheckStillAsSeen(std::span<const Step> steps) const {
  store_.Forget();
  for (const auto& [upload, replaces] : steps) {
    if (SeenAt(upload->path) != replaces) FailOvertaken();
  }
}

// A writer that has begun since takes the mark for that of one that was killed.
void Publication::CheckMarkIsOurs() const {
  if (mark_ && !IsOurs(mark_->path)) FailOvertaken();
}

void Publication::Complete(std::span<const Step> steps, bool is_conditional) {
  if (is_conditional && !bucket_.takes_conditions()) CheckStillAsSeen(steps);
  std::deque<std::string> bodies;
  std::vector<Call> calls;
  for (const auto& [upload, replaces] : steps) {
    S3Request request = upload->RequestToComplete(bucket_, output_, bodies.emplace_back());
    if (is_conditional && bucket_.takes_conditions()) {
      request.headers[replaces ? "if-match" : "if-none-match"] = replaces.value_or("*");
    }
    calls.push_back(bucket_.CallFor(std::move(request)));
  }
  is_in_doubt_ = true;
  Perform(calls);
  std::optional<Error> failure;
  bool is_overtaken = false;
  for (size_t i = 0; i < steps.size(); ++i) {
    Upload& upload = *steps[i].upload;
    const HttpResponse& answer = calls[i].response;
    const bool succeeded = upload.id.empty() ? answer.ok() : Bucket::Succeeded(answer);
    if (succeeded || IsOurs(upload.path)) {
      upload.id.clear();
      if (!steps[i].replaces) created_.push_back(upload.path);
    } else if (answer.status == 412 || answer.status == 409) {
      is_overtaken = true;
    } else if (!failure) {
      failure = bucket_.Explain(calls[i].name, "write it", answer);
    }
  }
  is_in_doubt_ = false;
  if (is_overtaken) FailOvertaken();
  if (failure) throw Error(*failure);
}

void Publication::OfFile(const ReplaceRules& rules) {
  store_.Forget();
  if (rules.check) rules.check();
  Complete(std::array{Step{&uploads_.at(""), std::nullopt}}, !rules.replaces_file);
}

void Publication::OfFolder(const ReplaceRules& rules, const std::string& old_mark) {
  store_.Forget();
  const EntryNames outdated = rules.check ? rules.check() : EntryNames();
  for (auto& [name, upload] : uploads_) {
    (name == rules.last_file ? last_ : first_).push_back({&upload, SeenAt(upload.path)});
  }
  try {
    if (Overwrites(first_) || !rules.last_file_is_all_that_counts || !old_mark.empty()) {
      mark_ = {.path = store_.PrefixOf(key_) + std::string(kReplacingMark), .held = output_};
      Complete(
          std::array{Step{&*mark_, old_mark.empty() ? std::nullopt : std::optional(old_mark)}});
      CheckStillAsSeen(first_);
    }
    // The rest usually takes a moment, and stopping within it would lose the old output.
    const auto patient_until = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    const ScopedPoll poll([&] {
      if (rules.poll && std::chrono::steady_clock::now() > patient_until) rules.poll();
    });
    CompleteFolder(rules, outdated);
  } catch (const Error& error) {
    if (!SettleAfterFailure()) throw;
    throw Error(
        error.kind(), "",
        fmt::format("{}; the folder keeps the mark {}, and is refused until it is written anew",
                    error.what(), Quoted(kReplacingMark)),
        error.system_error());
  } catch (...) {
    SettleAfterFailure();
    throw;
  }
}

void Publication::CompleteFolder(const ReplaceRules& rules, const EntryNames& outdated) {
  const bool overwrites = Overwrites(first_);
  can_be_undone_ = !overwrites;
  // Other readers then find no index, and do not follow the old one to new files.
  if (overwrites && Overwrites(last_) && rules.last_file.ends_with(".json")) {
    bucket_.Remove(std::array{last_[0].upload->path});
    last_[0].replaces.reset();
  }
  Complete(first_);
  CheckMarkIsOurs();
  can_be_undone_ = false;
  try {
    Complete(last_);
  } catch (const Error& error) {
    const bool was_refused = error.kind() == ErrorKind::kExists || error.system_error() == EACCES;
    can_be_undone_ = !overwrites && was_refused;
    throw;
  }
  CheckMarkIsOurs();
  // Without conditions, another writer may have removed our files as outdated.
  if (!bucket_.takes_conditions()) {
    store_.Forget();
    if (std::ranges::any_of(first_, [&](const Step& s) { return !SeenAt(s.upload->path); }))
      FailOvertaken();
  }
  std::vector<std::string> stale;
  for (const std::string& name : outdated) {
    if (!uploads_.contains(name)) stale.push_back(store_.PrefixOf(key_) + name);
  }
  bucket_.Remove(stale);
  if (mark_) bucket_.Remove(std::array{mark_->path});
}

bool Publication::SettleAfterFailure() {
  const bool made_mark = mark_ && std::erase(created_, mark_->path) > 0;
  const bool undoes = can_be_undone_ && !is_in_doubt_;
  bool is_marked = mark_ && !undoes;
  const auto is_ours = [&](const Step& step) { return IsOurs(step.upload->path); };
  CleanUpBriefly([&] {
    const bool holds_mark = mark_ && IsOurs(mark_->path);
    if (undoes) {
      // Whoever has taken the mark may have replaced these files, or may count on doing so.
      if (!mark_ || holds_mark) bucket_.Remove(created_);
      if (made_mark && holds_mark) bucket_.Remove(std::array{mark_->path});
    }
    if (!mark_ || holds_mark) return;
    // The other writer may have finished, and taken the mark away, with our files among its own.
    is_marked = std::ranges::any_of(first_, is_ours) || std::ranges::any_of(last_, is_ours);
    if (is_marked) Complete(std::array{Step{&*mark_, std::nullopt}});
  });
  return is_marked;
}

}  // namespace tensorhaul::io
