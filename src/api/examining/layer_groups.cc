#include "api/examining/layer_groups.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "model/run_parts.h"

namespace tensorhaul::api {
namespace {

// A name, taken apart at the numbers between its dots.
struct NumberedName {
  explicit NumberedName(std::string_view name) {
    for (size_t at = 0, end = 0; at <= name.size(); at = end + 1) {
      end = std::min(name.find('.', at), name.size());
      const std::string_view word = name.substr(at, end - at);
      const auto number = word.size() < 10 ? ParseCount(word) : std::nullopt;
      if (number && (word == "0" || word[0] != '0')) {
        numbers.push_back(*number);
        pieces.emplace_back();
      } else {
        pieces.back() += word;
      }
      if (end < name.size()) pieces.back() += '.';
    }
  }

  std::vector<std::string> pieces{1};
  Dims numbers;
};

// "3", "{0-60}" or "{0,2,5-7}".
std::string FormatNumbers(const std::set<int64_t>& numbers) {
  if (numbers.size() == 1) return std::to_string(*numbers.begin());
  std::vector<std::string> runs;
  for (auto at = numbers.begin(); at != numbers.end();) {
    const int64_t first = *at;
    int64_t last = first;
    for (++at; at != numbers.end() && *at == last + 1; ++at) ++last;
    runs.push_back(first == last ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  if (runs.size() > 5) runs = {runs[0], runs[1], runs[2], "...", runs.back()};
  std::string text;
  for (const std::string& run : runs) text += (text.empty() ? "{" : ",") + run;
  return text + "}";
}

// `numbers` are those of each member.
void NameGroup(const std::vector<std::string>& pieces, const std::vector<Dims>& numbers,
               LayerGroup& group) {
  group.name = pieces[0];
  for (size_t place = 0; place + 1 < pieces.size(); ++place) {
    Dims column;
    for (const Dims& own : numbers) column.push_back(own[place]);
    const std::set<int64_t> distinct(column.begin(), column.end());
    group.name += FormatNumbers(distinct) + pieces[place + 1];
    if (group.layers.empty() && distinct.size() > 1) group.layers = std::move(column);
  }
  group.layers.resize(numbers.size());
}

// How many times the larger is the smaller.
double Disparity(double a, double b) { return a == b ? 1 : std::max(a, b) / std::min(a, b); }

// The lower of the two in the middle: of two layers, the larger is the one that is doubted.
double Median(std::vector<double> values) {
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

// Healthy layers differ too, so a tensor must be far both in itself and for its group's spread.
void AddOutliers(const LayerGroup& group, std::vector<Outlier>& outliers) {
  const TensorInfo& first = group.members[0]->info;
  const bool is_matrix = first.shape.size() > 1;
  const double least_disparity = is_matrix ? 4 : 16;
  // Biases and one factor of a LoRA start at zero.
  const bool may_be_zero = !is_matrix || Contains(first.name, "lora_");
  std::vector<Outlier> all;
  std::vector<double> sizes;
  std::vector<std::string> zeroed;
  for (const InspectedTensor* tensor : group.members) {
    if (!tensor->stats || std::isnan(tensor->stats->rms) || !IsFloating(tensor->info.dtype))
      continue;
    if (tensor->stats->rms == 0) {
      zeroed.push_back(tensor->info.name);
    } else {
      all.push_back({tensor->info.name, tensor->stats->rms});
      sizes.push_back(tensor->stats->rms);
    }
  }
  const double typical = sizes.empty() ? 0 : Median(sizes);
  if (!may_be_zero || zeroed.size() <= all.size()) {
    for (std::string& name : zeroed) outliers.push_back({std::move(name), 0, typical});
  }
  if (all.size() < 2) return;
  for (double& size : sizes) size = Disparity(size, typical);
  const double limit = least_disparity * Median(sizes);
  for (size_t i = 0; i < all.size(); ++i) {
    if (sizes[i] > limit) outliers.push_back({std::move(all[i].name), all[i].rms, typical});
  }
}

}  // namespace

std::vector<LayerGroup> GroupLayers(std::span<const InspectedTensor> tensors, Grouping grouping) {
  std::vector<LayerGroup> groups;
  std::vector<std::vector<Dims>> numbers;
  std::map<std::tuple<std::vector<std::string>, Dims, std::string>, size_t> positions;
  for (const InspectedTensor& tensor : tensors) {
    const TensorInfo& info = tensor.info;
    if (grouping == Grouping::kNone) {
      groups.push_back({info.name, {&tensor}, {0}});
      continue;
    }
    NumberedName name(info.name);
    const std::string form = grouping == Grouping::kByDType
                                 ? fmt::format("{} {}", DTypeName(info.dtype), info.scheme)
                                 : "";
    const auto [position, is_new] =
        positions.try_emplace({std::move(name.pieces), info.shape, form}, groups.size());
    if (is_new) {
      groups.emplace_back();
      numbers.emplace_back();
    }
    groups[position->second].members.push_back(&tensor);
    numbers[position->second].push_back(std::move(name.numbers));
  }
  for (const auto& [key, position] : positions)
    NameGroup(std::get<0>(key), numbers[position], groups[position]);
  return groups;
}

std::vector<Outlier> FindOutliers(std::span<const InspectedTensor> tensors,
                                  const std::string& select) {
  std::vector<Outlier> outliers;
  for (const LayerGroup& group : GroupLayers(tensors, Grouping::kAnyDType)) {
    const TensorInfo& info = group.members[0]->info;
    // Moments, counters and a batch norm's statistics differ widely between healthy layers.
    if (model::PartOfRun(JoinPath(select, info.name)) != model::RunPart::kOptimizer &&
        !info.shape.empty() && !Contains(info.name, ".running_")) {
      AddOutliers(group, outliers);
    }
  }
  std::ranges::stable_sort(outliers, std::greater(), [](const Outlier& outlier) {
    return outlier.rms == 0 ? INFINITY : Disparity(outlier.rms, outlier.typical_rms);
  });
  return outliers;
}

}  // namespace tensorhaul::api
