#include "api/reports/tensor_table.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/dims.h"
#include "base/fail.h"

namespace tensorhaul::api {
namespace {

// Tensors that differ only in the numbers between their dots.
struct Fold {
  const TensorInfo* example;
  std::vector<std::string> pieces;  // The name around the numbers.
  std::vector<std::set<int64_t>> numbers;
  int64_t count = 0;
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

std::vector<Fold> FoldLayers(const std::vector<TensorInfo>& tensors) {
  std::vector<Fold> folds;
  std::map<std::tuple<std::vector<std::string>, DType, Dims, std::string>, size_t> positions;
  for (const TensorInfo& info : tensors) {
    std::vector<std::string> pieces(1);
    Dims numbers;
    for (size_t at = 0, end = 0; at <= info.name.size(); at = end + 1) {
      end = std::min(info.name.find('.', at), info.name.size());
      const std::string word = info.name.substr(at, end - at);
      if (!word.empty() && word.size() < 10 && (word == "0" || word[0] != '0') &&
          word.find_first_not_of("0123456789") == std::string::npos) {
        numbers.push_back(std::stoll(word));
        pieces.emplace_back();
      } else {
        pieces.back() += word;
      }
      if (end < info.name.size()) pieces.back() += '.';
    }
    const auto [position, is_new] =
        positions.try_emplace({pieces, info.dtype, info.shape, info.scheme}, folds.size());
    if (is_new) folds.push_back({&info, pieces, std::vector<std::set<int64_t>>(numbers.size())});
    Fold& fold = folds[position->second];
    for (size_t i = 0; i < numbers.size(); ++i) fold.numbers[i].insert(numbers[i]);
    ++fold.count;
  }
  return folds;
}

}  // namespace

std::string TensorTable(const std::vector<TensorInfo>& tensors) {
  using Row = std::array<std::string, 6>;
  std::vector<Row> rows = {{"name", "count", "dtype", "shape", "stored", "scheme"}};
  for (const Fold& fold : FoldLayers(tensors)) {
    std::string name = fold.pieces[0];
    for (size_t i = 0; i < fold.numbers.size(); ++i) {
      name += FormatNumbers(fold.numbers[i]) + fold.pieces[i + 1];
    }
    const TensorInfo& info = *fold.example;
    rows.push_back({Printable(name), std::to_string(fold.count), std::string(DTypeName(info.dtype)),
                    FormatDims(info.shape), FormatSize(info.stored_bytes * fold.count),
                    info.scheme});
  }
  if (std::ranges::all_of(tensors, &std::string::empty, &TensorInfo::scheme)) rows[0][5].clear();
  std::array<size_t, 6> widths{};
  for (const Row& row : rows) {
    for (size_t c = 0; c < row.size(); ++c)
      widths[c] = std::clamp<size_t>(row[c].size(), widths[c], 100);
  }
  std::string text;
  for (const Row& row : rows) {
    text += fmt::format("{:<{}}  {:>{}}  {:<{}}  {:<{}}  {:>{}}{}{}\n", row[0], widths[0], row[1],
                        widths[1], row[2], widths[2], row[3], widths[3], row[4], widths[4],
                        row[5].empty() ? "" : "  ", row[5]);
  }
  return text;
}

}  // namespace tensorhaul::api
