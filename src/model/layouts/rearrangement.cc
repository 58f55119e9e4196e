#include "model/layouts/rearrangement.h"

#include <algorithm>
#include <cctype>

#include "base/fail.h"
#include "base/text.h"
#include "model/layouts/sizes.h"
#include "views/reshape.h"

namespace tensorhaul::model {
namespace {

constexpr std::string_view kArrow = "->";

std::vector<std::string> AxesOf(const std::vector<std::vector<std::string>>& side) {
  std::vector<std::string> axes;
  for (const auto& dimension : side) axes.insert(axes.end(), dimension.begin(), dimension.end());
  return axes;
}

bool IsOfWord(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

[[noreturn]] void FailToParse(std::string_view text, std::string_view why) {
  Fail(ErrorKind::kInvalidArgument, "", "the view {} {}", Quoted(text), why);
}

}  // namespace

Rearrangement::Rearrangement(std::string text) : text_(std::move(text)) {
  const size_t arrow = text_.find(kArrow);
  if (arrow == std::string::npos) FailToParse(text_, "has no '->'");
  from_ = Parse(std::string_view(text_).substr(0, arrow));
  to_ = Parse(std::string_view(text_).substr(arrow + kArrow.size()));
  std::vector<std::string> before = AxesOf(from_);
  std::vector<std::string> after = AxesOf(to_);
  std::ranges::sort(before);
  std::ranges::sort(after);
  if (before != after || std::ranges::adjacent_find(before) != before.end() || ellipses_ == 1 ||
      before.size() > kMaxRank / 2) {
    FailToParse(text_, "must have each axis once on each side");
  }
}

Rearrangement::Side Rearrangement::Parse(std::string_view side) {
  side = Trimmed(side);
  if (const auto rest = WithoutSuffix(side, "...")) {
    side = *rest;
    ++ellipses_;
  }
  Side dimensions;
  bool is_open = false;
  while (!(side = Trimmed(side)).empty()) {
    const size_t length = std::ranges::find_if_not(side, IsOfWord) - side.begin();
    if (length == 0 && side[0] != (is_open ? ')' : '(')) {
      FailToParse(text_, "cannot be understood from " + Quoted(side));
    }
    if (!is_open) dimensions.emplace_back();
    if (length == 0) is_open = !is_open;
    if (length > 0) dimensions.back().emplace_back(side.substr(0, length));
    side.remove_prefix(std::max<size_t>(length, 1));
  }
  if (is_open) FailToParse(text_, "lacks a ')'");
  return dimensions;
}

Rearrangement Rearrangement::Reversed() const {
  Rearrangement reversed = *this;
  std::swap(reversed.from_, reversed.to_);
  return reversed;
}

Dims Rearrangement::SizesOfAxes(const views::LogicalTensor& tensor, const Json& config) const {
  const auto misfit = [&](std::string_view why) {
    Fail(ErrorKind::kInvalidArgument, "",
         "tensor {} has shape {}, which does not fit the view {}{}", Quoted(tensor.name),
         FormatDims(tensor.shape), Quoted(text_), why);
  };
  const size_t rank = tensor.shape.size();
  if (rank < from_.size() || (rank > from_.size() && ellipses_ == 0) || rank > kMaxRank / 2)
    misfit("");
  Dims sizes;
  for (size_t d = 0; d < from_.size(); ++d) {
    Dims own;
    std::string known;
    for (const std::string& axis : from_[d]) {
      own.push_back(SizeNamed(axis, config).value_or(0));
      if (own.back() > 0 && !ParseCount(axis)) known += fmt::format(", {} = {}", axis, own.back());
    }
    if (std::ranges::count(own, 0) > 1) misfit(": two axes of one dimension have no size");
    const auto open = std::ranges::find(own, 0);
    if (open != own.end()) {
      *open = 1;
      *open = tensor.shape[d] / CheckedByteCount(own, 1).value_or(INT64_MAX);
    }
    if (CheckedByteCount(own, 1) != tensor.shape[d])
      misfit(known + "; is the config this model's?");
    sizes.insert(sizes.end(), own.begin(), own.end());
  }
  return sizes;
}

views::LogicalTensor Rearrangement::Apply(views::LogicalTensor tensor, const Json& config) const {
  const Dims rest(tensor.shape.begin() + std::min(std::ssize(from_), std::ssize(tensor.shape)),
                  tensor.shape.end());
  Dims shape = SizesOfAxes(tensor, config);
  shape.insert(shape.end(), rest.begin(), rest.end());
  tensor = views::Reshaped(std::move(tensor), shape);
  std::vector<std::string> axes = AxesOf(from_);
  shape.clear();
  size_t placed = 0;
  for (const auto& dimension : to_) {
    shape.push_back(1);
    for (const std::string& axis : dimension) {
      const size_t at = std::ranges::find(axes, axis) - axes.begin();
      std::swap(axes[placed], axes[at]);
      tensor = views::Transposed(std::move(tensor), placed, at);
      shape.back() *= tensor.shape[placed++];
    }
  }
  shape.insert(shape.end(), rest.begin(), rest.end());
  return views::Reshaped(std::move(tensor), shape);
}

}  // namespace tensorhaul::model
