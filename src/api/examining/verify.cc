#include "tensorhaul/verify.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "api/examining/doubts.h"
#include "api/examining/tallies.h"
#include "api/opened_checkpoint.h"
#include "base/fail.h"
#include "base/text.h"
#include "exec/locate.h"
#include "io/store.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;

class Verification {
 public:
  Verification(const JobOptions& job, bool strict) : job_(job), strict_(strict) {}

  VerifyResult Run(const io::Location& path, const SourceOptions& options) {
    std::optional<api::OpenedCheckpoint> source;
    if (!Attempt([&] { source = api::OpenedCheckpoint::Open(path, options, job_); }))
      return result_;
    const std::vector<LogicalTensor> tensors = Check(*source, "");
    result_.tensors = std::ssize(tensors);
    // The state files hold those tensors too, whose bytes count once.
    for (const StoredTensor& part : records_) {
      for (const Chunk& chunk : part.chunks)
        counted_.emplace(chunk.source->name(), chunk.record->offset);
    }
    for (const std::string& file : api::StateFiles(source->catalog)) {
      Attempt([&] {
        Check(api::OpenedCheckpoint::Open(source->catalog.state_folder / file, {}, job_),
              file + ":");
      });
    }
    NoteInfinities();
    for (std::string& misfit : api::MisfitsWithConfig(*source, tensors, path))
      Doubt(std::move(misfit));
    NoteUncheckedFiles(api::UnreadWeightFiles(source->catalog, path));
    return result_;
  }

 private:
  // Reads all of a source, and returns its tensors. `prefix` goes before their names in the result.
  std::vector<LogicalTensor> Check(const api::OpenedCheckpoint& source, const std::string& prefix) {
    records_.clear();
    seen_.clear();
    unsound_.clear();
    std::ranges::copy(source.catalog.warnings, std::back_inserter(result_.warnings));
    const auto& problem = source.quantization.problem;
    if (problem)
      (source.unsupported() ? result_.warnings : result_.problems).push_back(problem->what());
    for (const quant::Refusal& refusal : source.quantization.refusals) {
      const bool unknown = refusal.error.kind() == ErrorKind::kUnsupported;
      (unknown ? result_.warnings : result_.problems).emplace_back(refusal.error.what());
    }
    std::vector<LogicalTensor> tensors = problem ? source.AsStored() : source.Understood();
    exec::ChunkFinder chunks;
    for (const StoredPtr& stored : source.catalog.tensors) chunks.Add(*stored);
    chunks.Locate(job_);
    for (const StoredPtr& stored : source.catalog.tensors) Survey(*stored);
    std::vector<const LogicalTensor*> sound;
    for (const LogicalTensor& tensor : tensors) {
      const auto is_unsound = [&](const auto& stored) { return unsound_.contains(stored.get()); };
      if (std::ranges::none_of(tensor.stored, is_unsound)) sound.push_back(&tensor);
    }
    // One pass does for a sound checkpoint. It stops at the first damage, so then each part is
    // read by itself, to list all of it.
    const size_t known = result_.problems.size();
    if (!Attempt([&] { Read(sound, records_, prefix); })) {
      const std::string first = std::move(result_.problems.back());
      result_.problems.pop_back();
      for (const StoredTensor& part : records_) Attempt([&] { Read({}, {&part, 1}, prefix); });
      for (const LogicalTensor* tensor : sound) Attempt([&] { Read({&tensor, 1}, {}, prefix); });
      if (result_.problems.size() == known) result_.problems.push_back(first);
    }
    return tensors;
  }

  // Returns false, and notes the problem, if `step` meets damage.
  template <typename Step>
  bool Attempt(const Step& step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      const ErrorKind kind = error.kind();
      if (kind != ErrorKind::kCorrupt && kind != ErrorKind::kTruncated &&
          kind != ErrorKind::kNotFound) {
        throw;
      }
      result_.problems.emplace_back(error.what());
      return false;
    }
  }

  // Finds every chunk, and collects the checksummed records that are new.
  void Survey(const StoredTensor& tensor) {
    StoredTensor fresh{.name = tensor.name};
    const bool found = Attempt([&] {
      for (const auto* chunks : {&tensor.chunks, &tensor.spare_chunks}) {
        for (const Chunk& listed : *chunks) {
          const Chunk& chunk = listed.Located();
          if (!chunk.record || !seen_.insert(chunk.record.get()).second) continue;
          if (!counted_.contains({chunk.source->name(), chunk.record->offset}))
            result_.checksummed_bytes += chunk.record->size;
          fresh.chunks.push_back(chunk);
        }
      }
    });
    if (!fresh.chunks.empty()) records_.push_back(std::move(fresh));
    if (!found || !tensor.unreadable.empty()) unsound_.insert(&tensor);
    if (tensor.unreadable.empty()) return;
    (tensor.is_damaged ? result_.problems : result_.warnings)
        .push_back(
            fmt::format("tensor {} cannot be read: {}", Quoted(tensor.name), tensor.unreadable));
  }

  void Read(std::span<const LogicalTensor* const> tensors, std::span<const StoredTensor> records,
            const std::string& prefix) {
    exec::IntegrityCheck integrity(!records.empty());
    for (const StoredTensor& part : records) integrity.Require(part);
    const std::vector<kernels::Tally> tallies = api::TallyTensors(tensors, integrity, job_);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::string name = prefix + tensors[i]->name;
      if (tallies[i].nans > 0) result_.nans.push_back({name, tallies[i].nans});
      if (tallies[i].infinities > 0) result_.infinities.push_back({name, tallies[i].infinities});
    }
  }

  void Doubt(std::string message) {
    (strict_ ? result_.problems : result_.warnings).push_back(std::move(message));
  }

  void NoteInfinities() {
    std::vector<std::string> names;
    int64_t total = 0;
    for (const auto& [name, count] : result_.infinities) {
      names.push_back(name);
      total = std::min(total, INT64_MAX - count) + count;
    }
    if (names.empty()) return;
    Doubt(fmt::format("{} {} {}", QuotedList(names, 4), names.size() == 1 ? "holds" : "hold",
                      Counted(total, "infinite value")));
  }

  void NoteUncheckedFiles(const std::vector<std::string>& files) {
    if (files.empty()) return;
    Doubt(fmt::format("{} of the folder {} not checked; pass {} path to check it: {}",
                      Counted(std::ssize(files), "checkpoint file"),
                      files.size() == 1 ? "was" : "were", files.size() == 1 ? "its" : "a file's",
                      QuotedList(files)));
  }

  const JobOptions& job_;
  bool strict_;
  VerifyResult result_;
  std::set<std::pair<std::string, int64_t>> counted_;  // Files, and offsets of records.
  // These are of the source that is being checked.
  std::vector<StoredTensor> records_;  // Each has one chunk for each record.
  std::unordered_set<const ChecksummedRange*> seen_;
  std::unordered_set<const StoredTensor*> unsound_;
};

}  // namespace

VerifyResult Verify(const std::filesystem::path& path, const SourceOptions& source,
                    const JobOptions& job, bool strict) {
  const io::Location location = io::Locate(path);
  // Opening it says why it is absent.
  if (!location.Exists()) location.Open();
  return Verification(job, strict).Run(location, source);
}

}  // namespace tensorhaul
