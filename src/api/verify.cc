#include "tensorhaul/verify.h"

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <unordered_set>

#include "api/opened_checkpoint.h"
#include "api/reports/json_lists.h"
#include "base/fail.h"
#include "exec/locate.h"
#include "exec/scan.h"
#include "io/store.h"
#include "kernels/measure.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;

// Cuts the dimensions of an expanded tensor, which only repeat its elements, to size one. Returns
// how many elements each remaining one stands for.
int64_t Collapse(LogicalTensor& tensor) {
  if (tensor.role != LogicalTensor::Role::kPlain || tensor.stored.size() != 1 ||
      tensor.stored[0]->chunks.size() != 1) {
    return 1;
  }
  const Chunk& whole = tensor.stored[0]->chunks[0].Located();
  if (std::ranges::count(whole.strides, 0) == 0) return 1;
  Chunk chunk = whole;
  for (size_t d = 0; d < chunk.strides.size(); ++d) {
    if (chunk.strides[d] == 0) chunk.box.shape[d] = 1;
  }
  const int64_t repeats = ElementCount(whole.box.shape) / ElementCount(chunk.box.shape);
  tensor = LogicalTensor::Of(std::make_shared<const StoredTensor>(
      StoredTensor{tensor.name, tensor.stored[0]->dtype, chunk.box.shape, {chunk}}));
  return repeats;
}

class Verification {
 public:
  explicit Verification(const JobOptions& job) : job_(job) {}

  VerifyResult Run(const io::Location& path, const SourceOptions& options) {
    std::optional<api::OpenedCheckpoint> source;
    if (!Attempt([&] { source = api::OpenedCheckpoint::Open(path, options, job_); }))
      return result_;
    result_.warnings = source->catalog.warnings;
    const auto& problem = source->quantization.problem;
    if (problem)
      (source->unsupported() ? result_.warnings : result_.problems).push_back(problem->what());
    for (const quant::Refusal& refusal : source->quantization.refusals) {
      const bool unknown = refusal.error.kind() == ErrorKind::kUnsupported;
      (unknown ? result_.warnings : result_.problems).emplace_back(refusal.error.what());
    }
    std::vector<LogicalTensor> tensors = problem ? source->AsStored() : source->Understood();
    result_.tensors = std::ssize(tensors);
    exec::ChunkFinder chunks;
    for (const StoredPtr& stored : source->catalog.tensors) chunks.Add(*stored);
    chunks.Locate(job_);
    for (const StoredPtr& stored : source->catalog.tensors) Survey(*stored);
    for (LogicalTensor& tensor : tensors) {
      const auto is_unsound = [&](const auto& stored) { return unsound_.contains(stored.get()); };
      if (std::ranges::any_of(tensor.stored, is_unsound)) continue;
      repeats_[&tensor] = Collapse(tensor);
      groups_.push_back({{&tensor, tensor.dtype}});
    }
    // One pass does for a sound checkpoint. It stops at the first damage, so then each part is
    // read by itself, to list all of it.
    const size_t known = result_.problems.size();
    if (!Attempt([&] { Read(groups_, records_); })) {
      const std::string first = std::move(result_.problems.back());
      result_.problems.pop_back();
      for (const StoredTensor& part : records_) Attempt([&] { Read({}, {&part, 1}); });
      for (const exec::Readings& group : groups_) Attempt([&] { Read({&group, 1}, {}); });
      if (result_.problems.size() == known) result_.problems.push_back(first);
    }
    return result_;
  }

 private:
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

  void Read(std::span<const exec::Readings> groups, std::span<const StoredTensor> records) {
    exec::IntegrityCheck integrity(!records.empty());
    for (const StoredTensor& part : records) integrity.Require(part);
    std::vector<std::atomic<int64_t>> nans(groups.size());
    exec::Scan(groups, integrity, job_, [&](size_t g, auto runs) {
      nans[g] += kernels::CountNans(groups[g][0].dtype, runs[0]);
    });
    for (size_t g = 0; g < groups.size(); ++g) {
      const LogicalTensor* tensor = groups[g][0].tensor;
      if (nans[g] > 0) result_.nans.push_back({tensor->name, nans[g] * repeats_.at(tensor)});
    }
  }

  const JobOptions& job_;
  VerifyResult result_;
  std::vector<exec::Readings> groups_;
  std::unordered_map<const LogicalTensor*, int64_t> repeats_;
  std::vector<StoredTensor> records_;  // Each has one chunk for each record.
  std::unordered_set<const ChecksummedRange*> seen_;
  std::unordered_set<const StoredTensor*> unsound_;
};

}  // namespace

std::string VerifyResult::Report(ReportStyle style) const {
  if (style == ReportStyle::kJson) {
    Json counts = Json::Object();
    for (const Nans& found : nans) counts.Append(Json::Int(found.count), found.tensor);
    Json report = Json::Object();
    report.Set("ok", Json::Bool(ok()))
        .Set("tensors", Json::Int(tensors))
        .Set("checksummed_bytes", Json::Int(checksummed_bytes))
        .Set("problems", api::JsonStrings(problems))
        .Set("nans", std::move(counts))
        .Set("warnings", api::JsonStrings(warnings));
    return report.Dump(2) + "\n";
  }
  std::string text;
  for (const std::string& warning : warnings) text += "warning: " + warning + "\n";
  for (const std::string& problem : problems) text += "problem: " + problem + "\n";
  for (const Nans& found : nans) {
    text += fmt::format("NaN: {} holds {}\n", Printable(found.tensor), found.count);
  }
  if (!ok())
    return text + fmt::format("not ok: {} problems or findings\n", problems.size() + nans.size());
  return text + fmt::format("ok: {} tensors, {}\n", tensors,
                            checksummed_bytes > 0
                                ? FormatSize(checksummed_bytes) + " under checksums"
                                : "which have no checksums");
}

VerifyResult Verify(const std::filesystem::path& path, const SourceOptions& source,
                    const JobOptions& job) {
  const io::Location location = io::Locate(path);
  // Opening it says why it is absent.
  if (!location.Exists()) location.Open();
  return Verification(job).Run(location, source);
}

}  // namespace tensorhaul
