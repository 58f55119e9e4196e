#include "api/output/pipeline.h"

#include <algorithm>
#include <numeric>
#include <sstream>
#include <unordered_set>

#include "api/output/replace_rules.h"
#include "base/crc.h"
#include "base/fail.h"
#include "formats/hf_folder/reader.h"

namespace tensorhaul::api {
namespace {

void CheckNamesDiffer(std::span<const TensorSpec> specs, const std::string& path) {
  std::unordered_set<std::string_view> names;
  for (const TensorSpec& spec : specs) {
    if (!names.insert(spec.name).second) {
      Fail(ErrorKind::kInvalidArgument, path, "two tensors would be named {}", Quoted(spec.name));
    }
  }
}

// Returns the check that the folder would still leave the same to this output.
std::function<void()> Inherit(const io::Location& folder, std::span<const TensorSpec> specs,
                              OutputSpec& output) {
  const bool is_quantized = std::ranges::any_of(specs, [](const TensorSpec& spec) {
    return formats::hf_folder::MayBeQuantized(spec.name, spec.dtype, spec.shape);
  });
  const Inheritance first = Inheritance::Of(folder, output.stem, is_quantized);
  output.stem = first.stem;
  output.config = first.config;
  return [=] {
    const Inheritance now = Inheritance::Of(folder, first.stem, is_quantized);
    if (now.stem == first.stem &&
        (now.config.is_null() || now.config.Dump() == first.config.Dump()))
      return;
    Fail(ErrorKind::kExists, folder.key(),
         "another run put another kind of model here while this output was written, so it was not "
         "replaced");
  };
}

// Equal in two processes that would write the same tensors into files of the same sizes.
std::string Fingerprint(const WritePlan& plan) {
  uint32_t crc = Crc32(std::as_bytes(std::span(plan.files.sizes)));
  for (const TensorSpec& spec : exec::SpecsOf(plan.producers)) {
    crc = Crc32(io::AsBytes(fmt::format("{} {} {}\n", spec.name, DTypeName(spec.dtype),
                                        FormatDims(spec.shape))),
                crc);
  }
  return std::to_string(crc);
}

std::vector<size_t> OwnFiles(const Dims& sizes, const Team& team) {
  const Dims owners = ChooseOwners(sizes, team.size);
  std::vector<size_t> own;
  for (size_t file = 0; file < owners.size(); ++file) {
    if (owners[file] == team.rank) own.push_back(file);
  }
  return own;
}

// One rank's part in writing one output.
class Rank {
 public:
  Rank(const Destination& target, const std::optional<Team>& team)
      : target_(target),
        team_(team.value_or(
            Team{0, 1, [](const std::string& message) { return std::vector{message}; }})) {
    if (team_.rank < 0 || team_.rank >= team_.size || !team_.all_gather) {
      Fail(ErrorKind::kInvalidArgument, "", "rank {} of {} is not in a team", team_.rank,
           team_.size);
    }
  }

  void Begin(const WritePlan& plan) {
    const std::string& path = target_.path().key();
    const std::string fingerprint = team_.size > 1 ? Fingerprint(plan) : "alone";
    if (std::ranges::count(Exchange(fingerprint), fingerprint) != team_.size) {
      Fail(ErrorKind::kInvalidArgument, path,
           "the ranks would write different outputs; give each the same source and options");
    }
    if (team_.rank == 0) output_ = BeginOutput(target_, plan.result.bytes);
    const std::string token = Exchange(output_ && team_.size > 1 ? output_->token() : "")[0];
    if (!output_) output_ = JoinOutput(target_.path(), target_.writer().kind, token, team_.rank);
  }

  // Returns this rank's receipt: a line that says so, and one for each warning.
  std::string WriteLocal(const WritePlan& plan, bool check_records, JobOptions job) {
    std::string receipt = "written";
    job.warn = [&](const std::string& warning) { receipt += '\n' + warning; };
    exec::WriteFiles(plan.files, OwnFiles(plan.files.sizes, team_), plan.producers, *output_,
                     check_records, job);
    return receipt;
  }

  void Commit(const std::string& receipt, WritePlan& plan, const JobOptions& options) {
    // Only the rank that wrote a tensor knows of its overflows.
    for (const std::string& message : Exchange(receipt)) {
      std::istringstream lines(message);
      lines.ignore(std::ssize(message), '\n');
      for (std::string line; std::getline(lines, line);) plan.result.warnings.push_back(line);
    }
    exec::Job waiting(options, plan.result.bytes);
    waiting.AddProgress(plan.result.bytes);
    const auto poll = [&] { waiting.Poll(); };
    if (team_.rank == 0) target_.Publish(*output_, plan.check_target, poll, plan.result.warnings);
    Exchange("published");
  }

 private:
  std::vector<std::string> Exchange(const std::string& message) {
    std::vector<std::string> messages = team_.all_gather(message);
    if (std::ssize(messages) != team_.size) {
      Fail(ErrorKind::kCancelled, target_.path().key(),
           "stopped, because another rank failed or died");
    }
    return messages;
  }

  const Destination& target_;
  Team team_;
  std::unique_ptr<io::Output> output_;
};

}  // namespace

WritePlan BeginPlan(const Destination& target, std::span<const TensorSpec> specs,
                    OutputSpec& output) {
  CheckNamesDiffer(specs, target.path().key());
  WritePlan plan{.result = {.tensors = std::ssize(specs)}};
  if (!target.is_folder()) return plan;
  if (output.max_shard_size < 1) {
    Fail(ErrorKind::kInvalidArgument, "", "the shard size must be positive");
  }
  if (output.config.is_null()) plan.check_target = Inherit(target.path(), specs, output);
  return plan;
}

WritePlan PlanOutput(const Destination& target, OutputSpec output) {
  const std::vector<TensorSpec> specs = exec::SpecsOf(output.tensors);
  WritePlan plan = BeginPlan(target, specs, output);
  std::vector<std::string>& warnings = plan.result.warnings;
  if (!target.writer().has_index) WarnOfLostIndexMetadata(output, warnings);
  Layout layout = target.writer().lay_out(output, specs, target.path(), warnings);
  if (target.is_folder()) std::ranges::move(output.LayOutSideFiles(), std::back_inserter(layout));
  plan.files = exec::FilePlan::Of(std::move(layout));
  plan.producers = std::move(output.tensors);
  return plan;
}

std::unique_ptr<io::Output> BeginOutput(const Destination& target, int64_t bytes) {
  std::unique_ptr<io::Output> output =
      target.path().store().Begin(target.path().key(), target.writer().kind);
  output->RequireSpace(bytes);
  return output;
}

std::unique_ptr<io::Output> JoinOutput(const io::Location& path, io::Output::Kind kind,
                                       const std::string& token, int64_t rank) {
  std::unique_ptr<io::Output> output = path.store().Join(path.key(), kind, token);
  if (!output && path.store().is_remote()) {
    Fail(ErrorKind::kNotFound, path.key(),
         "rank {} cannot see what rank 0 has begun there; all ranks must use one endpoint", rank);
  }
  if (!output) {
    Fail(ErrorKind::kNotFound, token,
         "rank {} cannot see this folder; the output must be on a file system that all ranks "
         "share, under the same path",
         rank);
  }
  return output;
}

Dims ChooseOwners(const Dims& sizes, int64_t ranks) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t file) { return sizes[file]; });
  Dims bytes(ranks, 0);
  Dims owners(sizes.size());
  for (const size_t file : order) {
    const auto least = std::ranges::min_element(bytes);
    *least += sizes[file];
    owners[file] = least - bytes.begin();
  }
  return owners;
}

WriteResult WriteOutput(const Destination& target, WritePlan plan, bool check_records,
                        const JobOptions& job, const std::optional<Team>& team) {
  plan.result.bytes = std::reduce(plan.files.sizes.begin(), plan.files.sizes.end());
  Rank rank(target, team);
  rank.Begin(plan);
  rank.Commit(rank.WriteLocal(plan, check_records, job), plan, job);
  return std::move(plan.result);
}

}  // namespace tensorhaul::api
