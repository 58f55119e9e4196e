#include "commands.h"

#include <fmt/core.h>

#include "tensorhaul/diff.h"
#include "tensorhaul/error.h"
#include "tensorhaul/inspect.h"
#include "tensorhaul/verify.h"
#include "terminal.h"

namespace tensorhaul::cli {
namespace {

constexpr int kExitFound = 1;

ReportStyle StyleOf(const Arguments& arguments) {
  return arguments.json ? ReportStyle::kJson : ReportStyle::kText;
}

// Runs `work` with the job's options and a progress bar, which is gone when it returns.
template <typename Work>
auto WithProgress(const Arguments& arguments, const Work& work) {
  ProgressBar bar;
  JobOptions job = arguments.options.job;
  job.progress = std::ref(bar);
  return work(job);
}

}  // namespace

int RunInspect(const Arguments& arguments) {
  Print(Inspect(arguments.source, arguments.options.source, StyleOf(arguments)));
  return 0;
}

int RunConvert(const Arguments& arguments) {
  WriteResult result;
  double seconds = 0;
  {
    ProgressBar bar;
    ConvertOptions options = arguments.options;
    options.job.progress = std::ref(bar);
    result = Convert(arguments.source, arguments.destination, options);
    seconds = bar.seconds();
  }
  PrintWarnings(result.warnings);
  Print(fmt::format("Wrote {} tensor{} ({}) to {} in {:.2f} s\n", result.tensors,
                    result.tensors == 1 ? "" : "s", FormatSize(result.bytes),
                    Printable(arguments.destination), seconds));
  return 0;
}

int RunDiff(const Arguments& arguments) {
  const DiffResult result = WithProgress(arguments, [&](const JobOptions& job) {
    return Diff(arguments.source, arguments.destination, {arguments.atol, arguments.rtol, job});
  });
  Print(result.Report(StyleOf(arguments)));
  return result.same() ? 0 : kExitFound;
}

int RunVerify(const Arguments& arguments) {
  const VerifyResult result = WithProgress(arguments, [&](const JobOptions& job) {
    return Verify(arguments.source, arguments.options.source, job);
  });
  Print(result.Report(StyleOf(arguments)));
  return result.ok() ? 0 : kExitFound;
}

}  // namespace tensorhaul::cli
