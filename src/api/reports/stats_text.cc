#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <unordered_map>

#include "api/examining/layer_groups.h"
#include "api/reports/text.h"
#include "base/fail.h"
#include "base/text.h"
#include "model/run_parts.h"

namespace tensorhaul::api {
namespace {

TensorStats StatsOrNone(const InspectedTensor& tensor) {
  return tensor.stats.value_or(TensorStats{NAN, NAN, NAN});
}

// A bar for the largest RMS in each layer, from zero; '!' for a layer that holds what is not
// finite. Neighbours share a bar if there are more layers than `most_bars`.
std::string Chart(const LayerGroup& group, size_t most_bars) {
  constexpr auto kBars = std::to_array<std::string_view>({"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"});
  std::map<int64_t, double> layers;
  double highest = 0;
  for (size_t i = 0; i < group.members.size(); ++i) {
    const TensorStats stats = StatsOrNone(*group.members[i]);
    double& height = layers[group.layers[i]];
    height = stats.nans > 0 || stats.infinities > 0 ? INFINITY : std::fmax(height, stats.rms);
    highest = std::fmax(highest, stats.rms);
  }
  if (layers.size() < 2) return {};
  const size_t share = (layers.size() + most_bars - 1) / most_bars;
  std::vector<double> heights((layers.size() + share - 1) / share);
  for (size_t at = 0; const auto& [layer, height] : layers) {
    double& bar = heights[at++ / share];
    bar = std::max(bar, height);
  }
  std::string chart;
  for (const double height : heights) {
    chart +=
        std::isinf(height) ? "!" : kBars.at(highest > 0 ? std::lround(7 * (height / highest)) : 0);
  }
  return chart;
}

// All of a group as if it were one tensor. The counts are doubles, since expanded tensors are huge.
struct GroupStats {
  explicit GroupStats(const LayerGroup& group) {
    for (const InspectedTensor* tensor : group.members) {
      const TensorStats stats = StatsOrNone(*tensor);
      min = std::fmin(min, stats.min);
      max = std::fmax(max, stats.max);
      if (!std::isnan(stats.rms)) {
        squares += static_cast<long double>(stats.rms) * stats.rms;
        ++measured;
      }
      nans += static_cast<double>(stats.nans);
      infinities += static_cast<double>(stats.infinities);
      zeros += static_cast<double>(stats.zeros);
    }
  }

  double rms() const {
    return measured > 0 ? static_cast<double>(std::sqrt(squares / measured)) : NAN;
  }

  double min = NAN;
  double max = NAN;
  long double squares = 0;
  int measured = 0;
  double nans = 0;
  double infinities = 0;
  double zeros = 0;
};

std::string CountOrNothing(double count) { return count > 0 ? Rounded(count) : ""; }

std::string HowFar(const Outlier& outlier) {
  if (outlier.rms == 0) return "all zeros";
  return outlier.rms > outlier.typical_rms
             ? fmt::format("RMS {}x the usual", Rounded(outlier.rms / outlier.typical_rms))
             : fmt::format("RMS 1/{} of the usual", Rounded(outlier.typical_rms / outlier.rms));
}

}  // namespace

std::string NotFinite(int64_t nans, int64_t infinities) {
  std::string text = nans > 0 ? Counted(nans, "NaN") : "";
  if (infinities == 0) return text;
  return fmt::format("{}{}{} {}", text, nans > 0 ? " and " : "", WithCommas(infinities),
                     infinities == 1 ? "infinity" : "infinities");
}

void WriteFindings(const InspectResult& result, Page& page) {
  constexpr size_t kMostOfEach = 5;
  const std::vector<LayerGroup> groups = GroupLayers(result.tensors, Grouping::kAnyDType);
  std::unordered_map<std::string_view, const LayerGroup*> group_of;
  for (const LayerGroup& group : groups) {
    for (const InspectedTensor* tensor : group.members) group_of[tensor->info.name] = &group;
  }
  std::vector<std::pair<std::string, std::string>> damaged;
  for (const InspectedTensor& tensor : result.tensors) {
    const TensorStats stats = StatsOrNone(tensor);
    if (std::string what = NotFinite(stats.nans, stats.infinities); !what.empty())
      damaged.emplace_back(tensor.info.name, std::move(what));
  }
  std::ranges::stable_sort(damaged, {},
                           [](const auto& one) { return model::PartOfRun(one.first); });
  std::vector<Row> rows;
  const auto add = [&](const std::string& name, const std::string& what, Colour colour) {
    rows.push_back({{name, what, Chart(*group_of.at(name), 16)}, colour});
  };
  for (size_t i = 0; i < page.Shown(damaged.size(), kMostOfEach); ++i)
    add(damaged[i].first, damaged[i].second, Colour::kRed);
  for (size_t i = 0; i < page.Shown(result.outliers.size(), kMostOfEach); ++i)
    add(result.outliers[i].name, HowFar(result.outliers[i]), Colour::kYellow);
  const size_t hidden = damaged.size() + result.outliers.size() - rows.size();
  page.Gap();
  if (rows.empty())
    page.Line("", "No NaN or infinity was found, and no layer stands out.", Colour::kGreen);
  page.Table({{"stands out", Column::kElided}, {""}, {"by layer", Column::kOptional}},
             std::move(rows));
  page.More(hidden, "finding");
}

void WriteStatsTable(const InspectResult& result, Page& page) {
  std::vector<Row> rows;
  for (const LayerGroup& group :
       GroupLayers(result.tensors, page.shows_all() ? Grouping::kNone : Grouping::kAnyDType)) {
    const GroupStats stats(group);
    rows.push_back(
        {{group.name, Rounded(stats.rms()), Chart(group, 16),
          std::isnan(stats.min) ? ""
                                : fmt::format("{} to {}", Rounded(stats.min), Rounded(stats.max)),
          CountOrNothing(stats.nans), CountOrNothing(stats.infinities),
          CountOrNothing(stats.zeros)},
         stats.nans + stats.infinities > 0 ? Colour::kRed : Colour::kPlain});
  }
  page.Gap();
  page.Table({{"name", Column::kElided},
              {"RMS", Column::kWhole, true},
              {"by layer"},
              {"min to max", Column::kOptional},
              {"NaN", Column::kOptional, true},
              {"inf", Column::kOptional, true},
              {"zeros", Column::kOptional, true}},
             std::move(rows));
}

}  // namespace tensorhaul::api
