#include "api/reports/text.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::api {

void Write(const VerifyResult& result, Page& page) {
  for (const std::string& warning : result.warnings)
    page.Line("warning: ", warning, Colour::kYellow);
  for (const std::string& problem : result.problems) page.Line("problem: ", problem, Colour::kRed);
  for (const auto& [tensor, count] : result.nans)
    page.Line("NaN: ", fmt::format("{} holds {}", tensor, WithCommas(count)), Colour::kRed);
  if (!result.ok()) {
    page.Line("not ok: ", Counted(std::ssize(result.problems) + std::ssize(result.nans), "finding"),
              Colour::kRed);
    return;
  }
  const std::string checked = result.checksummed_bytes > 0
                                  ? FormatSize(result.checksummed_bytes) + " under checksums"
                                  : "with no checksums";
  const std::string caveat =
      result.warnings.empty() ? "" : ", but " + Counted(std::ssize(result.warnings), "warning");
  page.Line("ok: ", fmt::format("{}, {}{}", Counted(result.tensors, "tensor"), checked, caveat),
            caveat.empty() ? Colour::kGreen : Colour::kYellow);
}

}  // namespace tensorhaul::api
