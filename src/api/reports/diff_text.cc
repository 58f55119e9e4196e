#include <algorithm>
#include <cmath>
#include <set>

#include "api/examining/saved_values.h"
#include "api/reports/text.h"
#include "base/dims.h"
#include "base/fail.h"
#include "base/text.h"
#include "model/run_parts.h"

namespace tensorhaul::api {
namespace {

// What matters most of a difference.
std::string Headline(const TensorDiff& diff) {
  if (diff.a.shape != diff.b.shape)
    return fmt::format("shape {} against {}", FormatDims(diff.a.shape), FormatDims(diff.b.shape));
  if (!diff.not_compared.empty()) return "not compared";
  const std::string in_a = NotFinite(diff.nans_a, diff.infinities_a);
  const std::string in_b = NotFinite(diff.nans_b, diff.infinities_b);
  if (std::isinf(diff.max_absolute_error) && !(in_a.empty() && in_b.empty())) {
    if (in_b.empty()) return in_a + " in A";
    return in_a.empty() ? in_b + " in B" : fmt::format("{} in A, {} in B", in_a, in_b);
  }
  if (diff.max_absolute_error == 0) return "only the dtype";
  return fmt::format("error {}{}", Rounded(diff.relative_error),
                     std::isnan(diff.cosine) ? "" : fmt::format(", cosine {:.4f}", diff.cosine));
}

// The relative error alone would hide that B is the one that has blown up.
std::string Growth(const TensorDiff& diff) {
  const auto [smaller, larger] = std::minmax(diff.norm_a, diff.norm_b);
  const bool a_is_larger = diff.norm_a > diff.norm_b;
  if (larger <= 2 * smaller) return {};
  if (smaller == 0) return a_is_larger ? "B is zero" : "A is zero";
  return fmt::format(fmt::runtime(a_is_larger ? "A is {}x B" : "B is {}x A"),
                     Rounded(larger / smaller));
}

std::string Details(const TensorDiff& diff) {
  std::string text;
  if (diff.a.dtype != diff.b.dtype)
    text = fmt::format("{} against {}; ", DTypeName(diff.a.dtype), DTypeName(diff.b.dtype));
  if (!diff.not_compared.empty()) return text + diff.not_compared;
  return text + fmt::format("largest error {}; {} of {}", Rounded(diff.max_absolute_error),
                            WithCommas(diff.elements_beyond_tolerance),
                            Counted(ElementCount(diff.a.shape), "element"));
}

void WriteChanged(std::string_view label, const std::vector<const TensorDiff*>& changed,
                  size_t most, std::string_view noun, Page& page) {
  std::vector<Row> rows;
  for (size_t i = 0; i < page.Shown(changed.size(), most); ++i) {
    const TensorDiff& diff = *changed[i];
    const std::string growth = Growth(diff);
    const bool is_grave = std::isinf(diff.max_absolute_error) || !diff.not_compared.empty();
    const Colour doubt = growth.empty() ? Colour::kPlain : Colour::kYellow;
    rows.push_back({{diff.a.name + ":", Headline(diff), growth, Details(diff)},
                    is_grave ? Colour::kRed : doubt});
  }
  const size_t hidden = changed.size() - rows.size();
  page.Table(
      {{"", Column::kElided, false, fmt::format("{}: ", label)}, {}, {}, {"", Column::kOptional}},
      std::move(rows));
  page.More(hidden, noun);
}

void WriteChangedValues(const DiffResult& result, Page& page) {
  std::vector<const ValueDiff*> values;
  std::set<std::pair<std::string_view, std::string>> seen;
  const auto both = [&](const ValueDiff& diff) {
    const auto shown = [&](const std::optional<Value>& value, int digits) {
      return value ? Repr(*value, digits) : "absent";
    };
    const int digits =
        shown(diff.a, kShownDigits) == shown(diff.b, kShownDigits) ? 0 : kShownDigits;
    const std::string a = shown(diff.a, digits);
    const std::string b = shown(diff.b, digits);
    // Long values are shown from just before where they part.
    const size_t most = page.shows_all() ? 200 : 24;
    const size_t common = std::ranges::mismatch(a, b).in1 - a.begin();
    const size_t start = common + 4 < most ? 0 : StartOfCharacter(a, common - 8);
    const auto part = [&](std::string_view text) {
      return (start > 0 ? "…" : "") + Shortened(text.substr(start), most);
    };
    return fmt::format("{} against {}", part(a), part(b));
  };
  for (const ValueDiff& diff : result.values) {
    const std::string_view last = std::string_view(diff.path).substr(diff.path.rfind('.') + 1);
    if (seen.emplace(last, both(diff)).second || page.shows_all()) values.push_back(&diff);
  }
  std::ranges::stable_sort(values, {}, [](const ValueDiff* diff) {
    return std::pair(!diff->a || !diff->b, RankOfValue(diff->path));
  });
  values.resize(page.Shown(values.size(), 4));
  std::vector<Row> rows;
  rows.reserve(values.size());
  for (const ValueDiff* diff : values) {
    rows.push_back({{diff->path + ":", both(*diff)}});
  }
  page.Table({{"", Column::kElided, false, "value: "}, {}}, std::move(rows));
  page.More(result.values.size() - values.size(), "saved value");
}

void WriteLone(std::string_view label, const std::vector<std::string>& names, Page& page) {
  const size_t shown = page.Shown(names.size(), 4);
  for (size_t i = 0; i < shown; ++i) page.Line(label, names[i], Colour::kYellow);
  page.More(names.size() - shown, "tensor");
}

// A narrow terminal leaves out the column that shows the dtypes.
void WriteCasts(const DiffResult& result, Page& page) {
  const auto is_cast = [](const TensorDiff& diff) {
    return diff.differs && diff.a.dtype != diff.b.dtype;
  };
  const auto first = std::ranges::find_if(result.changed, is_cast);
  if (first == result.changed.end()) return;
  page.Line("note: ",
            fmt::format("the dtype differs in {}, such as {} against {}; --rtol 0.004 allows for "
                        "a cast to bfloat16",
                        Counted(std::ranges::count_if(result.changed, is_cast), "tensor"),
                        DTypeName(first->a.dtype), DTypeName(first->b.dtype)));
}

std::string Verdict(const DiffResult& result) {
  if (result.same()) {
    const std::string tensors =
        result.common_tensors == 0 ? "there are no tensors, so they are"
        : result.common_tensors == 1
            ? "the tensor is"
            : fmt::format("all {} are", Counted(result.common_tensors, "tensor"));
    const int64_t values = std::ssize(result.values);
    return fmt::format("{} {}{}", tensors,
                       result.changed.empty() ? "the same" : "within the tolerance",
                       values == 0 ? ""
                                   : fmt::format(", but {} {}", Counted(values, "saved value"),
                                                 values == 1 ? "differs" : "differ"));
  }
  const int64_t differing = std::ranges::count(result.changed, true, &TensorDiff::differs);
  return fmt::format("{} of {} {}; {} only in A, {} only in B", WithCommas(differing),
                     Counted(result.common_tensors, "common tensor"),
                     differing == 1 || result.common_tensors == 1 ? "differs" : "differ",
                     WithCommas(std::ssize(result.only_in_a)),
                     WithCommas(std::ssize(result.only_in_b)));
}

}  // namespace

void Write(const DiffResult& result, Page& page) {
  for (const std::string& warning : result.warnings)
    page.Line("warning: ", warning, Colour::kYellow);
  std::vector<const TensorDiff*> tolerated;
  std::vector<const TensorDiff*> weights;
  // Moments change more between healthy steps than a damaged weight may, so they are listed apart.
  std::vector<const TensorDiff*> state;
  // So are those that B has as zeros, as it may have biases, since any change is infinite for them.
  std::vector<const TensorDiff*> from_zero;
  for (const TensorDiff& diff : result.changed) {
    const bool is_weight = model::PartOfRun(diff.a.name) == model::RunPart::kModel;
    const bool is_grave = std::isinf(diff.max_absolute_error);
    auto& of_model = !is_grave && std::isinf(diff.relative_error) ? from_zero : weights;
    auto& differing = is_weight || is_grave ? of_model : state;
    (diff.differs ? differing : tolerated).push_back(&diff);
  }
  WriteChanged("within tolerance", tolerated, 3, "tolerated tensor", page);
  WriteChanged("differs", weights, 8, "tensor", page);
  WriteChanged("differs", from_zero, 2, "tensor", page);
  WriteChanged("differs", state, 3, "state tensor", page);
  WriteChangedValues(result, page);
  WriteLone("only in A: ", result.only_in_a, page);
  WriteLone("only in B: ", result.only_in_b, page);
  WriteCasts(result, page);
  page.Line("", Verdict(result), result.same() ? Colour::kGreen : Colour::kBold);
}

}  // namespace tensorhaul::api
