#include "tensorhaul/inspect.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "jobs/source.h"

namespace tensorhaul {
namespace {

struct Totals {
  int64_t tensors = 0;
  int64_t parameters = 0;
  int64_t stored_bytes = 0;
  int64_t dequantized_bytes = 0;

  double bits_per_weight() const {
    return parameters > 0
               ? 8.0 * static_cast<double>(stored_bytes) / static_cast<double>(parameters)
               : 0;
  }
};

struct Summary {
  std::string path;
  std::string format;
  std::string method;
  size_t files = 0;
  Totals all;
  std::map<std::string, Totals> schemes;
  std::vector<TensorInfo> tensors;  // In natural order.
  std::map<std::string, std::string> unreadable;
  std::map<std::string, std::string> metadata;
  std::vector<std::string> warnings;
};

int64_t DequantizedBytes(const TensorInfo& info) {
  return info.scheme.empty() ? info.stored_bytes
                             : ElementCount(info.shape) * ElementSize(info.dtype);
}

void Count(const TensorInfo& info, Totals& totals) {
  ++totals.tensors;
  totals.parameters += ElementCount(info.shape);
  totals.stored_bytes += info.stored_bytes;
  totals.dequantized_bytes += DequantizedBytes(info);
}

Summary Summarise(const jobs::Source& source) {
  const formats::Catalog& catalog = source.catalog;
  Summary summary;
  summary.path = catalog.path;
  summary.format = catalog.format;
  summary.method = source.quantization.config.method;
  summary.metadata = catalog.metadata;
  summary.warnings = catalog.warnings;
  if (source.unsupported()) summary.warnings.emplace_back(source.quantization.problem->what());
  for (const auto& tensor : source.unsupported() ? source.AsStored() : source.Dequantized()) {
    const TensorInfo& info = summary.tensors.emplace_back(jobs::Describe(tensor));
    Count(info, summary.all);
    if (!info.scheme.empty()) Count(info, summary.schemes[info.scheme]);
  }
  std::ranges::sort(summary.tensors, NaturalLess, &TensorInfo::name);
  std::set<std::string_view> files;
  summary.all.stored_bytes = 0;
  for (const formats::StoredPtr& stored : catalog.tensors) {
    summary.all.stored_bytes += stored->size_bytes();
    if (!stored->unreadable.empty()) summary.unreadable[stored->name] = stored->unreadable;
    for (const formats::Chunk& chunk : stored->chunks) files.insert(chunk.source->name());
  }
  summary.files = std::max<size_t>(files.size(), 1);
  return summary;
}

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

std::string WithCommas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string ToText(const Summary& summary) {
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<13}{}\n", label, value);
  };
  line("path", Printable(summary.path));
  line("format",
       fmt::format("{}, {} file{}", summary.format, summary.files, summary.files == 1 ? "" : "s"));
  for (const auto& [scheme, totals] : summary.schemes) {
    line("scheme", fmt::format("{}: {} tensors, {:.2f} bits per weight", scheme,
                               WithCommas(totals.tensors), totals.bits_per_weight()));
  }
  if (summary.schemes.empty())
    line("scheme", summary.method.empty() ? "none" : Printable(summary.method));
  line("tensors", WithCommas(summary.all.tensors));
  line("parameters", WithCommas(summary.all.parameters));
  line("stored", FormatSize(summary.all.stored_bytes));
  if (!summary.schemes.empty()) line("dequantized", FormatSize(summary.all.dequantized_bytes));
  for (const auto& [name, reason] : summary.unreadable)
    line("unreadable", Quoted(name) + ": " + Printable(reason));
  for (const std::string& warning : summary.warnings) line("warning", warning);
  return text + "\n" + TensorTable(summary.tensors);
}

std::string ToJson(const Summary& summary) {
  Json schemes = Json::Object();
  for (const auto& [name, totals] : summary.schemes) {
    schemes.Append(Json::Object()
                       .Set("tensors", Json::Int(totals.tensors))
                       .Set("parameters", Json::Int(totals.parameters))
                       .Set("bits_per_weight", Json::Double(totals.bits_per_weight())),
                   name);
  }
  Json tensors = Json::Array();
  for (const TensorInfo& info : summary.tensors) {
    Json entry = Json::Object();
    entry.Set("name", Json::String(info.name))
        .Set("dtype", Json::String(DTypeName(info.dtype)))
        .Set("shape", Json::Ints(info.shape))
        .Set("scheme", info.scheme.empty() ? Json() : Json::String(info.scheme))
        .Set("stored_bytes", Json::Int(info.stored_bytes));
    if (const auto reason = summary.unreadable.find(info.name);
        reason != summary.unreadable.end()) {
      entry.Set("unreadable", Json::String(reason->second));
    }
    tensors.Append(std::move(entry));
  }
  Json metadata = Json::Object();
  for (const auto& [key, value] : summary.metadata) metadata.Append(Json::String(value), key);
  Json warnings = Json::Array();
  for (const std::string& warning : summary.warnings) warnings.Append(Json::String(warning));
  Json report = Json::Object();
  report.Set("path", Json::String(summary.path))
      .Set("format", Json::String(summary.format))
      .Set("files", Json::Int(static_cast<int64_t>(summary.files)))
      .Set("quant_method", summary.method.empty() ? Json() : Json::String(summary.method))
      .Set("schemes", std::move(schemes))
      .Set("parameters", Json::Int(summary.all.parameters))
      .Set("stored_bytes", Json::Int(summary.all.stored_bytes))
      .Set("dequantized_bytes", Json::Int(summary.all.dequantized_bytes))
      .Set("metadata", std::move(metadata))
      .Set("warnings", std::move(warnings))
      .Set("tensors", std::move(tensors));
  return report.Dump(2) + "\n";
}

}  // namespace

std::string Inspect(const std::filesystem::path& path, const SourceOptions& options,
                    ReportStyle style) {
  const Summary summary = Summarise(jobs::Source::Open(path, options));
  return style == ReportStyle::kJson ? ToJson(summary) : ToText(summary);
}

}  // namespace tensorhaul
