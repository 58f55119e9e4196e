#include "api/reports/json.h"
#include "api/reports/text.h"

namespace tensorhaul {
namespace {

template <typename Result>
std::string ReportOf(const Result& result, ReportStyle style, const TextOptions& text) {
  if (style == ReportStyle::kJson) return api::ToJson(result).Dump(2) + "\n";
  api::Page page(text);
  api::Write(result, page);
  return std::move(page).Finish();
}

}  // namespace

std::string InspectResult::Report(ReportStyle style, const TextOptions& text) const {
  return ReportOf(*this, style, text);
}

std::string DiffResult::Report(ReportStyle style, const TextOptions& text) const {
  return ReportOf(*this, style, text);
}

std::string VerifyResult::Report(ReportStyle style, const TextOptions& text) const {
  return ReportOf(*this, style, text);
}

}  // namespace tensorhaul
