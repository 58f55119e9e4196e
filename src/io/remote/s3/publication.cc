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
  return Perform(bucket_.CallFor({"HEAD", path})).header(kOutputHeader) == output_;
}

void Publication::Complete(std::span<const Step> steps, bool is_conditional) {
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
  for (size_t i = 0; i < steps.size(); ++i) {
    Upload& upload = *steps[i].upload;
    const HttpResponse& answer = calls[i].response;
    const bool succeeded = upload.id.empty() ? answer.ok() : Bucket::Succeeded(answer);
    if (succeeded || IsOurs(upload.path)) {
      upload.id.clear();
      if (!steps[i].replaces) created_.push_back(upload.path);
    } else if (answer.status == 412 || answer.status == 409) {
      failure.emplace(ErrorKind::kExists, calls[i].name,
                      "another run wrote this while the output was made, so it was not replaced");
    } else if (!failure) {
      failure = bucket_.Explain(calls[i].name, "write it", answer);
    }
  }
  is_in_doubt_ = false;
  if (failure) throw Error(*failure);
}

void Publication::OfFile(const ReplaceRules& rules) {
  store_.Forget();
  if (rules.check) rules.check();
  Complete(std::array{Step{&uploads_.at(""), std::nullopt}}, !rules.replaces_file);
}

void Publication::OfFolder(const ReplaceRules& rules, const std::string& old_mark) {
  const std::string prefix = store_.PrefixOf(key_);
  store_.Forget();
  const EntryNames outdated = rules.check ? rules.check() : EntryNames();
  std::vector<Step> first;
  std::vector<Step> last;
  for (auto& [name, upload] : uploads_) {
    const size_t start = upload.path.rfind('/') + 1;
    const auto listing = store_.ListingAt(upload.path.substr(0, start));
    const auto old = listing->files.find(upload.path.substr(start));
    (name == rules.last_file ? last : first)
        .push_back({&upload,
                    old != listing->files.end() ? std::optional(old->second.etag) : std::nullopt});
  }
  const bool overwrites =
      std::ranges::any_of(first, [](const Step& s) { return s.replaces.has_value(); });
  const bool needs_mark = overwrites || !rules.last_file_is_all_that_counts || !old_mark.empty();
  Upload mark{.path = prefix + std::string(kReplacingMark), .held = output_};
  // Once an old file is gone, only going on can give a whole output.
  bool can_be_undone = true;
  try {
    if (needs_mark) {
      Complete(std::array{Step{&mark, old_mark.empty() ? std::nullopt : std::optional(old_mark)}});
    }
    can_be_undone = !overwrites;
    // Other readers then find no index, and do not follow the old one to new files.
    if (overwrites && !last.empty() && last[0].replaces && rules.last_file.ends_with(".json")) {
      bucket_.Remove(std::array{last[0].upload->path});
      last[0].replaces.reset();
    }
    Complete(first);
    // If the answer is lost, the output may show, and must then have all its files.
    can_be_undone = false;
    try {
      Complete(last);
    } catch (const Error& error) {
      can_be_undone =
          !overwrites && (error.kind() == ErrorKind::kExists || error.system_error() == EACCES);
      throw;
    }
  } catch (...) {
    if (can_be_undone && !is_in_doubt_) {
      CleanUpBriefly([&] {
        // The mark goes last.
        const bool has_own_mark = std::erase(created_, mark.path) > 0;
        bucket_.Remove(created_);
        if (has_own_mark) bucket_.Remove(std::array{mark.path});
      });
    }
    throw;
  }
  std::vector<std::string> stale;
  for (const std::string& name : outdated) {
    if (!uploads_.contains(name)) stale.push_back(prefix + name);
  }
  bucket_.Remove(stale);
  if (needs_mark) bucket_.Remove(std::array{mark.path});
}

}  // namespace tensorhaul::io
