#include "commands.h"

#include <fmt/core.h>

#include "team.h"
#include "tensorhaul/diff.h"
#include "tensorhaul/error.h"
#include "tensorhaul/inspect.h"
#include "tensorhaul/shard.h"
#include "tensorhaul/verify.h"
#include "terminal.h"

namespace tensorhaul::cli {
namespace {

constexpr int kExitFound = 1;

template <typename Result>
void PrintReport(const Result& result, const Arguments& arguments) {
  TextOptions text = TextOptionsOfOutput();
  text.all = arguments.all;
  Print(result.Report(arguments.json ? ReportStyle::kJson : ReportStyle::kText, text));
}

// Runs `work` with the job's options and a progress bar, which is gone when it returns.
template <typename Work>
auto WithProgress(const Arguments& arguments, const Work& work) {
  ProgressBar bar;
  JobOptions job = arguments.options.job;
  job.progress = std::ref(bar);
  return work(job);
}

void PrintWorstErrors(const std::vector<QuantizationError>& errors) {
  constexpr size_t kShown = 5;
  if (errors.empty()) return;
  Print(fmt::format("Quantized {} weight{}. The largest relative errors:\n", errors.size(),
                    errors.size() == 1 ? "" : "s"));
  for (size_t i = 0; i < errors.size() && i < kShown; ++i) {
    Print(fmt::format("{:7.2f}%  {}\n", 100 * errors[i].relative_error, Printable(errors[i].name)));
  }
}

// Runs a command that takes convert's arguments.
template <typename Command>
int Write(const Arguments& arguments, const Command& command) {
  WriteResult result;
  double seconds = 0;
  {
    ProgressBar bar;
    ConvertOptions options = arguments.options;
    options.job.progress = std::ref(bar);
    options.team = InheritedTeam();
    result = command(arguments.source, arguments.destination, options);
    if (options.team && options.team->rank != 0) return 0;
    seconds = bar.seconds();
  }
  PrintWarnings(result.warnings);
  if (!result.layout.empty())
    Print(fmt::format("Applied the layout {}\n", Printable(result.layout)));
  Print(fmt::format("Wrote {} tensor{} ({}) to {} in {:.2f} s\n", result.tensors,
                    result.tensors == 1 ? "" : "s", FormatSize(result.bytes),
                    Printable(arguments.destination), seconds));
  PrintWorstErrors(result.quantization_errors);
  return 0;
}

}  // namespace

int RunInspect(const Arguments& arguments) {
  const ConvertOptions& shared = arguments.options;
  PrintReport(WithProgress(arguments,
                           [&](const JobOptions& job) {
                             return Examine(arguments.source,
                                            {shared.source, job, shared.select, shared.include,
                                             shared.exclude, arguments.stats});
                           }),
              arguments);
  return 0;
}

int RunConvert(const Arguments& arguments) { return Write(arguments, Convert); }

int RunShard(const Arguments& arguments) {
  const ShardPlan plan = ShardPlan::Read(arguments.mesh, arguments.plan);
  return Write(arguments, [&](const auto& source, const auto& destination, const auto& options) {
    return Shard(source, destination, plan, options);
  });
}

int RunDiff(const Arguments& arguments) {
  const ConvertOptions& shared = arguments.options;
  const DiffResult result = WithProgress(arguments, [&](const JobOptions& job) {
    return Diff(arguments.source, arguments.destination,
                {arguments.atol, arguments.rtol, job, shared.source, shared.merge_lora, arguments.a,
                 arguments.b, shared.select, shared.include, shared.exclude});
  });
  PrintReport(result, arguments);
  return result.same() ? 0 : kExitFound;
}

int RunVerify(const Arguments& arguments) {
  const VerifyResult result = WithProgress(arguments, [&](const JobOptions& job) {
    return Verify(arguments.source, arguments.options.source, job, arguments.strict);
  });
  PrintReport(result, arguments);
  return result.ok() ? 0 : kExitFound;
}

}  // namespace tensorhaul::cli
