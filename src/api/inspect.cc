#include "tensorhaul/inspect.h"

#include <algorithm>
#include <map>
#include <set>

#include "api/opened_checkpoint.h"
#include "api/reports/json_lists.h"
#include "api/reports/tensor_table.h"
#include "base/fail.h"
#include "base/text.h"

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

Summary Summarise(const api::OpenedCheckpoint& source) {
  const Catalog& catalog = source.catalog;
  Summary summary;
  summary.path = catalog.path;
  summary.format = catalog.format;
  summary.method = source.quantization.config.method;
  summary.metadata = catalog.metadata;
  summary.warnings = catalog.warnings;
  if (std::string why = source.WhatStaysStored(); !why.empty())
    summary.warnings.push_back(std::move(why));
  for (const auto& tensor : source.Understood()) {
    const TensorInfo& info = summary.tensors.emplace_back(api::Describe(tensor));
    Count(info, summary.all);
    if (!info.scheme.empty()) Count(info, summary.schemes[info.scheme]);
  }
  std::ranges::sort(summary.tensors, NaturalLess, &TensorInfo::name);
  std::set<std::string_view> files;
  summary.all.stored_bytes = 0;
  for (const StoredPtr& stored : catalog.tensors) {
    summary.all.stored_bytes += stored->size_bytes();
    if (!stored->unreadable.empty()) summary.unreadable[stored->name] = stored->unreadable;
    for (const Chunk& chunk : stored->chunks) files.insert(chunk.source->name());
  }
  summary.files = std::max<size_t>(files.size(), 1);
  return summary;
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
  return text + "\n" + api::TensorTable(summary.tensors);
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
      .Set("warnings", api::JsonStrings(summary.warnings))
      .Set("tensors", std::move(tensors));
  return report.Dump(2) + "\n";
}

}  // namespace

std::string Inspect(const std::filesystem::path& path, const SourceOptions& options,
                    ReportStyle style) {
  const Summary summary = Summarise(api::OpenedCheckpoint::Open(io::Locate(path), options, {}));
  return style == ReportStyle::kJson ? ToJson(summary) : ToText(summary);
}

}  // namespace tensorhaul
