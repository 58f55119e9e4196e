#include "api/reports/page.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::api {
namespace {

constexpr size_t kGutter = 2;

bool StartsCharacter(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80; }

size_t WidthOf(std::string_view text) { return std::ranges::count_if(text, StartsCharacter); }

// The bytes in the first `count` characters.
size_t BytesOf(std::string_view text, size_t count) {
  size_t at = 0;
  while (at < text.size() && (!StartsCharacter(text[at]) || count-- > 0)) ++at;
  return at;
}

// The end of a name says the most, so that is kept, with the numbers of its layer and its expert.
std::string Elided(std::string_view text, size_t width) {
  constexpr size_t kLeastEnd = 12;
  const size_t whole = WidthOf(text);
  if (whole <= width) return std::string(text);
  size_t cut = BytesOf(text, whole - width + 1);
  if (const size_t dot = text.find('.', cut - 1); dot < cut + (width / 2)) cut = dot + 1;
  for (size_t dot = text.find('.'); dot < cut - 1; dot = text.find('.', dot + 1)) {
    const size_t end = text.find_first_not_of("0123456789", dot + 1);
    if (end == dot + 1 || end == std::string_view::npos || text[end] != '.') continue;
    if (width < end - dot + kLeastEnd) break;
    return fmt::format("…{}{}", text.substr(dot + 1, end - dot - 1),
                       Elided(text.substr(end), width - (end - dot)));
  }
  return fmt::format("…{}", text.substr(cut));
}

}  // namespace

void Page::Append(std::string_view line, Colour colour) {
  line = line.substr(0, line.find_last_not_of(' ') + 1);
  std::string cut;
  if (options_.width > 0 && std::cmp_greater(WidthOf(line), options_.width))
    line = cut = Shortened(line, options_.width - 1);
  text_ += options_.colour && colour != Colour::kPlain
               ? fmt::format("\033[{}m{}\033[0m\n", static_cast<int>(colour), line)
               : fmt::format("{}\n", line);
}

void Page::More(size_t hidden, std::string_view noun) {
  if (hidden == 0) return;
  Line("",
       fmt::format("... and {}; --all lists them",
                   Counted(static_cast<int64_t>(hidden), fmt::format("more {}", noun))),
       Colour::kFaint);
}

void Page::Line(std::string_view label, std::string_view text, Colour colour) {
  Wrap(label, Printable(text), colour);
}

void Page::Wrap(std::string_view label, std::string_view rest, Colour colour) {
  std::string margin(label);
  const size_t room =
      options_.width > 0 ? std::max<int64_t>(options_.width - std::ssize(label), 1) : rest.size();
  do {
    size_t end = BytesOf(rest, room);
    if (const size_t space = rest.rfind(' ', end);
        end < rest.size() && space < rest.size() && space > 0)
      end = space;
    Append(margin.append(rest.substr(0, end)), colour);
    rest.remove_prefix(std::min(rest.find_first_not_of(' ', end), rest.size()));
    margin.assign(label.size(), ' ');
  } while (!rest.empty());
}

void Page::Gap() {
  if (!text_.empty() && !text_.ends_with("\n\n")) text_ += '\n';
}

std::vector<size_t> Page::Fit(const std::vector<Column>& columns,
                              std::vector<size_t> widths) const {
  // A name is still known at this length, and it is not shortened further for an optional column.
  constexpr size_t kTellingWidth = 40;
  constexpr size_t kLeastWidth = 16;
  if (options_.width <= 0) return widths;
  const auto excess = [&] {
    size_t total = 0;
    for (size_t c = 0; c < widths.size(); ++c)
      total += widths[c] > 0 ? columns[c].label.size() + widths[c] + kGutter : 0;
    return total - std::min(total, options_.width + kGutter);
  };
  const size_t elided = std::ranges::find(columns, Column::kElided, &Column::fit) - columns.begin();
  const auto spare = [&](size_t least) { return widths[elided] - std::min(widths[elided], least); };
  for (size_t c = columns.size(); c-- > 0 && excess() > spare(kTellingWidth);) {
    if (columns[c].fit == Column::kOptional) widths[c] = 0;
  }
  widths[elided] -= std::min(excess(), spare(kLeastWidth));
  return widths;
}

void Page::Table(const std::vector<Column>& columns, std::vector<Row> rows) {
  // One very long name must not widen every row.
  constexpr size_t kMostPadding = 100;
  std::vector<size_t> widths(columns.size());
  for (Row& row : rows) {
    for (size_t c = 0; c < columns.size(); ++c) {
      row.cells[c] = Printable(row.cells[c]);
      widths[c] = std::max(widths[c], std::min(WidthOf(row.cells[c]), kMostPadding));
    }
  }
  Row titles{{}, Colour::kBold};
  for (size_t c = 0; c < columns.size(); ++c) {
    titles.cells.push_back(columns[c].title);
    if (widths[c] > 0) widths[c] = std::max(widths[c], columns[c].title.size());
  }
  if (!rows.empty() && !std::ranges::all_of(titles.cells, &std::string::empty))
    rows.insert(rows.begin(), std::move(titles));
  widths = Fit(columns, std::move(widths));
  if (options_.width <= 0) {
    for (const Row& row : rows) AppendRow(columns, widths, row);
    return;
  }
  const size_t c = std::ranges::find(columns, Column::kElided, &Column::fit) - columns.begin();
  std::map<std::string, int> lookalikes;
  for (const Row& row : rows) ++lookalikes[Elided(row.cells[c], widths[c])];
  for (Row& row : rows) {
    std::string name = Elided(row.cells[c], widths[c]);
    const bool is_alarm = row.colour == Colour::kRed || row.colour == Colour::kYellow;
    if (name == row.cells[c] || (!is_alarm && lookalikes[name] == 1)) {
      row.cells[c] = std::move(name);
      AppendRow(columns, widths, row);
      continue;
    }
    Wrap(columns[c].label, std::exchange(row.cells[c], {}), row.colour);
    AppendRow(columns, widths, row);
  }
}

void Page::AppendRow(const std::vector<Column>& columns, const std::vector<size_t>& widths,
                     const Row& row) {
  std::string line;
  for (size_t c = 0; c < columns.size(); ++c) {
    if (widths[c] == 0) continue;
    const std::string cell = options_.width > 0 ? Shortened(row.cells[c], widths[c]) : row.cells[c];
    const std::string padding(widths[c] - std::min(widths[c], WidthOf(cell)), ' ');
    line += cell.empty() ? std::string(columns[c].label.size(), ' ') : columns[c].label;
    line += columns[c].is_right_aligned ? padding + cell : cell + padding;
    line.append(kGutter, ' ');
  }
  Append(line, row.colour);
}

std::string Rounded(double value) {
  if (std::isnan(value)) return "-";
  // Below a million, all the digits read more easily than an exponent does.
  return std::abs(value) >= 100 && std::abs(value) < 1e6 ? WithCommas(std::llround(value))
                                                         : fmt::format("{:.3g}", value);
}

size_t StartOfCharacter(std::string_view text, size_t byte) {
  while (byte > 0 && !StartsCharacter(text[byte])) --byte;
  return byte;
}

std::string Shortened(std::string_view text, size_t most) {
  const size_t end = BytesOf(text, most);
  return std::string(text.substr(0, end)) + (end < text.size() ? "…" : "");
}

}  // namespace tensorhaul::api
