#include "commands.h"

#include <fmt/core.h>

#include "tensorhaul/error.h"
#include "tensorhaul/inspect.h"
#include "terminal.h"

namespace tensorhaul::cli {

int RunInspect(const Arguments& arguments) {
  Print(Inspect(arguments.source, arguments.options.source,
                arguments.json ? ReportStyle::kJson : ReportStyle::kText));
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

}  // namespace tensorhaul::cli
