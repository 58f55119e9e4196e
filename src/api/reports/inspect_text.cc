#include <algorithm>
#include <array>
#include <map>

#include "api/examining/layer_groups.h"
#include "api/examining/saved_values.h"
#include "api/reports/text.h"
#include "base/dims.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::api {
namespace {

constexpr size_t kLongestValue = 200;

std::string_view LastComponent(std::string_view path) { return path.substr(path.rfind('.') + 1); }

void Field(Page& page, std::string_view label, std::string_view text,
           Colour colour = Colour::kPlain) {
  page.Line(fmt::format("{:<13}", label), text, colour);
}

void WriteAdapter(const AdapterInfo& adapter, Page& page) {
  std::string text = adapter.type.empty() ? "of an unknown type" : adapter.type;
  if (adapter.rank) text += fmt::format(", rank {}", *adapter.rank);
  if (adapter.alpha) text += fmt::format(", alpha {}", *adapter.alpha);
  Field(page, "adapter", text);
  if (!adapter.base.empty()) Field(page, "base", adapter.base);
}

void WriteMetadata(const InspectResult& result, Page& page) {
  const size_t shown = page.Shown(result.metadata.size(), 4);
  size_t count = 0;
  for (const auto& [key, value] : result.metadata) {
    if (count == shown) break;
    const std::string entry = fmt::format("{} = {}", key, value);
    Field(page, count++ == 0 ? "metadata" : "", page.shows_all() ? entry : Shortened(entry, 64));
  }
  page.More(result.metadata.size() - shown, "key");
}

void WriteSummary(const InspectResult& result, Page& page) {
  Field(page, "path", result.path);
  Field(page, "format", fmt::format("{}, {}", result.format, Counted(result.files, "file")));
  for (const auto& [scheme, totals] : result.schemes) {
    Field(page, "scheme",
          fmt::format("{}: {}, {:.2f} bits per weight", scheme, Counted(totals.tensors, "tensor"),
                      BitsPerWeight(totals)));
  }
  if (result.schemes.empty() && !result.quant_method.empty())
    Field(page, "scheme", result.quant_method);
  if (result.adapter) WriteAdapter(*result.adapter, page);
  Field(page, "tensors", WithCommas(std::ssize(result.tensors)));
  Field(page, "parameters",
        result.model_parameters == result.parameters
            ? WithCommas(result.parameters)
            : fmt::format("{} in the model; {} elements in all",
                          WithCommas(result.model_parameters), WithCommas(result.parameters)));
  Field(page, "stored", FormatSize(result.stored_bytes));
  if (!result.schemes.empty()) Field(page, "dequantized", FormatSize(result.dequantized_bytes));
  WriteMetadata(result, page);
  for (const InspectedTensor& tensor : result.tensors) {
    if (!tensor.unreadable.empty())
      Field(page, "unreadable", Quoted(tensor.info.name) + ": " + tensor.unreadable,
            Colour::kYellow);
  }
  for (const std::string& warning : result.warnings)
    Field(page, "warning", warning, Colour::kYellow);
}

// Some trainers save the same settings once for each parameter.
void WriteValues(const InspectResult& result, Page& page) {
  std::vector<const SavedValue*> values;
  std::map<std::tuple<std::string_view, std::string_view, std::string>, size_t> alike;
  for (const SavedValue& saved : result.values) {
    const std::string_view path = saved.path;
    const auto key = std::tuple(path.substr(0, path.find('.')), LastComponent(path),
                                Shortened(Repr(saved.value), kLongestValue));
    if (alike[key]++ == 0 || page.shows_all()) values.push_back(&saved);
  }
  std::ranges::stable_sort(values, {},
                           [](const SavedValue* saved) { return RankOfValue(saved->path); });
  values.resize(page.Shown(values.size(), 14));
  std::vector<Row> rows;
  for (const SavedValue* saved : values) {
    const std::string value = Repr(saved->value, page.shows_all() ? 0 : kShownDigits);
    rows.push_back({{saved->path, Shortened(value, page.shows_all() ? kLongestValue : 32)}});
  }
  page.Gap();
  page.Table({{"saved value", Column::kElided}, {""}}, std::move(rows));
  page.More(result.values.size() - values.size(), "saved value");
}

void WriteSubtrees(const InspectResult& result, Page& page) {
  std::vector<std::pair<std::string, Subtotal>> subtrees(result.subtrees.begin(),
                                                         result.subtrees.end());
  // The table of tensors would say the same.
  if (subtrees.size() == result.tensors.size()) return;
  std::ranges::stable_sort(subtrees, std::greater(),
                           [](const auto& subtree) { return subtree.second.stored_bytes; });
  subtrees.resize(page.Shown(subtrees.size(), 8));
  std::vector<Row> rows;
  rows.reserve(subtrees.size());
  for (const auto& [name, totals] : subtrees) {
    rows.push_back({{name, WithCommas(totals.tensors), WithCommas(totals.parameters),
                     FormatSize(totals.stored_bytes)}});
  }
  page.Gap();
  page.Table({{"subtree", Column::kElided},
              {"tensors", Column::kOptional, true},
              {"elements", Column::kWhole, true},
              {"stored", Column::kOptional, true}},
             std::move(rows));
  page.More(result.subtrees.size() - subtrees.size(), "subtree");
}

void WriteTensorTable(const InspectResult& result, Page& page) {
  std::vector<Row> rows;
  for (const LayerGroup& group :
       GroupLayers(result.tensors, page.shows_all() ? Grouping::kNone : Grouping::kByDType)) {
    const TensorInfo& info = group.members[0]->info;
    const int64_t count = std::ssize(group.members);
    rows.push_back({{group.name, std::to_string(count), std::string(DTypeName(info.dtype)),
                     FormatDims(info.shape), FormatSize(info.stored_bytes * count), info.scheme}});
  }
  page.Gap();
  page.Table({{"name", Column::kElided},
              {"count", Column::kOptional, true},
              {"dtype"},
              {"shape"},
              {"stored", Column::kOptional, true},
              {"scheme", Column::kOptional}},
             std::move(rows));
}

}  // namespace

double BitsPerWeight(const Subtotal& totals) {
  return totals.parameters > 0 ? 8.0 * static_cast<double>(totals.stored_bytes) /
                                     static_cast<double>(totals.parameters)
                               : 0;
}

int64_t RankOfValue(std::string_view path) {
  constexpr auto kProgress = std::to_array<std::string_view>(
      {"step", "global_step", "global_steps", "iteration", "epoch", "lr", "learning_rate", "loss"});
  constexpr auto kSettings =
      std::to_array<std::string_view>({"last_epoch", "weight_decay", "betas", "eps", "momentum"});
  const int64_t depth = std::ranges::count(path, '.');
  const std::string_view last = LastComponent(path);
  if (std::ranges::count(kProgress, last) > 0) return depth == 0 ? 0 : 1;
  if (depth == 0) return 2;
  return std::ranges::count(kSettings, last) > 0 ? 3 : 3 + depth;
}

void Write(const InspectResult& result, Page& page) {
  const bool has_stats = std::ranges::any_of(
      result.tensors, [](const InspectedTensor& tensor) { return tensor.stats.has_value(); });
  WriteSummary(result, page);
  if (has_stats) WriteFindings(result, page);
  WriteValues(result, page);
  WriteSubtrees(result, page);
  (has_stats ? WriteStatsTable : WriteTensorTable)(result, page);
}

}  // namespace tensorhaul::api
