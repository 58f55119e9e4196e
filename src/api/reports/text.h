#pragma once

#include <string>
#include <string_view>

#include "api/reports/page.h"
#include "tensorhaul/diff.h"
#include "tensorhaul/inspect.h"
#include "tensorhaul/verify.h"

// The reports for people.
namespace tensorhaul::api {

// Of a saved number, unless all of it is asked for.
inline constexpr int kShownDigits = 6;

void Write(const InspectResult& result, Page& page);
void Write(const DiffResult& result, Page& page);
void Write(const VerifyResult& result, Page& page);

// These two are parts of the first, for a result with statistics.
void WriteFindings(const InspectResult& result, Page& page);
void WriteStatsTable(const InspectResult& result, Page& page);

// Orders saved values: the step and the learning rate come first, then what lies near the root.
int64_t RankOfValue(std::string_view path);

double BitsPerWeight(const Subtotal& totals);

// "2 NaNs and 1 infinity"; empty if there are none.
std::string NotFinite(int64_t nans, int64_t infinities);

}  // namespace tensorhaul::api
