#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensorhaul/inspect.h"

namespace tensorhaul::api {

// The values are the terminal's codes.
enum class Colour : uint8_t {
  kPlain = 0,
  kBold = 1,
  kFaint = 2,
  kRed = 31,
  kGreen = 32,
  kYellow = 33
};

struct Column {
  enum Fit : uint8_t {
    kWhole,
    kElided,    // It loses its beginning if the row is too wide. A table has exactly one.
    kOptional,  // The last of these are left out first.
  };

  std::string title{};
  Fit fit = kWhole;
  bool is_right_aligned = false;
  std::string label{};  // It stands before each cell, and is never cut.
};

struct Row {
  std::vector<std::string> cells;
  Colour colour = Colour::kPlain;
};

// A report for people, within the terminal's width. It escapes all the text that it is given.
class Page {
 public:
  explicit Page(const TextOptions& options) : options_(options) {}

  // How many items of a list to show. It never hides just one.
  size_t Shown(size_t count, size_t most) const {
    return options_.all || count <= most + 1 ? count : most;
  }
  // Says how many items of a list were not shown, if any.
  void More(size_t hidden, std::string_view noun);
  bool shows_all() const { return options_.all; }

  // The text follows the label, and wraps under itself.
  void Line(std::string_view label, std::string_view text, Colour colour = Colour::kPlain);
  // An empty line, unless the page is empty or ends in one.
  void Gap();
  // A name that the width cuts gets a line of its own if its row has colour, or if it would look
  // like another. A column whose cells are all empty is left out, and so are the titles if all are
  // empty.
  void Table(const std::vector<Column>& columns, std::vector<Row> rows);

  std::string Finish() && { return std::move(text_); }

 private:
  void Append(std::string_view line, Colour colour);
  // These two take text that has been escaped.
  void Wrap(std::string_view label, std::string_view rest, Colour colour);
  void AppendRow(const std::vector<Column>& columns, const std::vector<size_t>& widths,
                 const Row& row);
  // The width of each column; 0 leaves it out.
  std::vector<size_t> Fit(const std::vector<Column>& columns, std::vector<size_t> widths) const;

  TextOptions options_;
  std::string text_;
};

// With three significant digits.
std::string Rounded(double value);

// Where the character that holds this byte starts.
size_t StartOfCharacter(std::string_view text, size_t byte);

// At most `most` characters of it, with the cut marked.
std::string Shortened(std::string_view text, size_t most);

}  // namespace tensorhaul::api
