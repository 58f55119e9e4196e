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

std::vector<std::string> Publication::OursAmong(const std::vector<std::string>& paths) const {
  std::vector<Call> calls;
  calls.reserve(paths.size());
  for (const std::string& path : paths) calls.push_back(bucket_.CallFor({"HEAD", path}));
  Perform(calls);
  std::vector<std::string> ours;
  for (size_t i = 0; i < calls.size(); ++i) {
    const HttpResponse& answer = calls[i].response;
    if (answer.status >= 500) throw bucket_.Explain(calls[i].name, "read it", answer);
    if (answer.header(kOutputHeader) == output_) ours.push_back(paths[i]);
  }
  return ours;
}

std::vector<std::string> Publication::AllPaths() const {
  std::vector<std::string> paths;
  for (const auto* steps : {&added_, &replacing_, &last_}) {
    for (const Step& step : *steps) paths.push_back(step.upload->path);
  }
  return paths;
}

bool Publication::ChangesNothing(const Upload& upload) const {
  const std::string key = bucket_.root() + upload.path;
  if (!upload.id.empty() || store_.Examine(key) != EntryKind::kFile) return false;
  const SourcePtr old = store_.Open(key);
  return old->size() == std::ssize(upload.held) && old->ReadAll(old->size()) == upload.held;
}

std::string Publication::MarkPath() const {
  return store_.PrefixOf(key_) + std::string(kReplacingMark);
}

void Publication::Mark() {
  marks_ = true;
  bucket_.Send(RequestToPut(bucket_, MarkPath(), AsBytes(output_)), "write it");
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
  for (const auto& [upload, replaces] : steps) {
    if (SeenAt(upload->path) != replaces) FailOvertaken();
  }
}

void Publication::CheckLockIsHeld() const {
  if (lock_.is_taken() && !lock_.IsStillHeld()) FailOvertaken();
}

void Publication::Complete(std::span<const Step> steps, bool is_conditional) {
  if (steps.empty()) return;
  if (is_conditional && !bucket_.takes_conditions()) {
    store_.Forget();
    CheckStillAsSeen(steps);
  }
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
    const bool succeeded = upload.id.empty() ? answer.ok() : HasResult(answer);
    // A write whose answer was lost is refused when it is repeated, since it has succeeded. libcurl
    // may repeat it unasked.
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

void Publication::OfFolder(const ReplaceRules& rules) {
  lock_.AwaitOthers();
  const EntryNames outdated = rules.check ? rules.check() : EntryNames();
  const std::optional<std::string> old_mark = SeenAt(MarkPath());
  was_marked_ = old_mark.has_value();
  for (auto& [name, upload] : uploads_) {
    const Step step{&upload, SeenAt(upload.path)};
    if (name == rules.last_file) {
      last_.push_back(step);
    } else if (!step.replaces) {
      added_.push_back(step);
    } else if (!rules.last_file_is_all_that_counts || !ChangesNothing(upload)) {
      replacing_.push_back(step);
    }
  }
  const bool may_mix = !replacing_.empty() || !rules.last_file_is_all_that_counts || was_marked_;
  try {
    // The rest usually takes a moment, and stopping within it would lose the old output.
    const auto patient_until = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    const ScopedPoll poll([&] {
      if (rules.poll && std::chrono::steady_clock::now() > patient_until) rules.poll();
    });
    if (may_mix || !bucket_.takes_conditions()) {
      if (!lock_.Take() || SeenAt(MarkPath()) != old_mark) FailOvertaken();
      for (const auto* steps : {&added_, &replacing_, &last_}) CheckStillAsSeen(*steps);
    }
    if (may_mix) Mark();
    CompleteFolder(rules, outdated);
  } catch (const Error& error) {
    if (!RollBackOrMark()) throw;
    throw Error(
        error.kind(), "",
        fmt::format("{}; the folder keeps the mark {}, and is refused until it is written anew",
                    error.what(), Quoted(kReplacingMark)),
        error.system_error());
  } catch (...) {
    RollBackOrMark();
    throw;
  }
  CleanUpBriefly([&] { lock_.Release(); });
}

void Publication::CompleteFolder(const ReplaceRules& rules, const EntryNames& outdated) {
  Complete(added_);
  CheckLockIsHeld();
  can_be_undone_ = replacing_.empty();
  // Other readers then find no index, and do not follow the old one to new files.
  if (!replacing_.empty() && !last_.empty() && last_[0].replaces &&
      rules.last_file.ends_with(".json")) {
    bucket_.Remove(std::array{last_[0].upload->path});
    last_[0].replaces.reset();
  }
  Complete(replacing_);
  can_be_undone_ = false;
  try {
    Complete(last_);
  } catch (const Error& error) {
    const bool was_refused = error.kind() == ErrorKind::kExists || error.system_error() == EACCES;
    can_be_undone_ = replacing_.empty() && was_refused;
    throw;
  }
  CheckLockIsHeld();
  std::vector<std::string> stale;
  for (const std::string& name : outdated) {
    if (!uploads_.contains(name)) stale.push_back(store_.PrefixOf(key_) + name);
  }
  bucket_.Remove(stale);
  if (marks_) bucket_.Remove(std::array{MarkPath()});
  if (!lock_.is_taken()) return;
  // A write of one who has lost the lock may have landed meanwhile. If it lands later, that writer
  // marks the folder itself.
  if (const auto paths = AllPaths(); OursAmong(paths) != paths) FailOvertaken();
  CheckLockIsHeld();
}

bool Publication::RollBackOrMark() {
  const bool undoes = can_be_undone_ && !is_in_doubt_;
  bool is_marked = marks_;
  CleanUpBriefly([&] {
    const bool is_alone = !lock_.is_taken() || lock_.IsStillHeld();
    const std::vector<std::string> paths = AllPaths();
    if (undoes && is_alone) {
      bucket_.Remove(OursAmong(created_));
      if (marks_ && !was_marked_) bucket_.Remove(std::array{MarkPath()});
      is_marked = marks_ && was_marked_;
    } else if (lock_.is_taken()) {
      // Another writer's files may lie among ours, and its mark may be gone.
      const size_t ours = OursAmong(paths).size();
      is_marked = is_alone ? marks_ || (ours < paths.size() && IsOurs(paths.back()))
                           : ours > 0 || (marks_ && !lock_.IsFree());
      if (is_marked) Mark();
    }
  });
  CleanUpBriefly([&] { lock_.Release(); });
  return is_marked;
}

}  // namespace tensorhaul::io
