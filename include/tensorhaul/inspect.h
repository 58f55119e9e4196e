#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/export.h"
#include "tensorhaul/value.h"

namespace tensorhaul {

enum class ReportStyle {
  kText,  // For people; the wording may change.
  kJson,  // For programs; keys are only ever added.
};

// How a report for people is laid out.
struct TextOptions {
  int width = 0;  // In columns; 0 sets no limit.
  bool colour = false;
  bool all = false;  // Fold no list.
};

struct InspectOptions {
  SourceOptions source{};
  JobOptions job{};
  // These three are as for Convert.
  std::string select{};
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  // Read every tensor, for its TensorStats. Layers that Megatron stacks are then listed one by one.
  bool stats = false;
};

// Of a tensor's dequantized values. The first three are of the finite ones, and NaN if there are
// none. `rms` is good to five digits.
struct TensorStats {
  double min = 0;
  double max = 0;
  double rms = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  int64_t zeros = 0;
};

struct InspectedTensor {
  TensorInfo info{};
  // Why it cannot be read; empty if it can.
  std::string unreadable{};
  // Absent unless asked for, and for types that pack several values in a byte.
  std::optional<TensorStats> stats{};
};

// Something other than weights that a run saved, by its dotted path. It is None, a Boolean, a
// number, a string, bytes, or a list or tuple of those. Anything else is described in a string.
struct SavedValue {
  std::string path;
  Value value;
};

struct Subtotal {
  int64_t tensors = 0;
  int64_t parameters = 0;
  int64_t stored_bytes = 0;
};

// A tensor whose RMS is far from that of the same tensor in other layers, or a matrix of zeros.
struct Outlier {
  std::string name;
  double rms = 0;
  double typical_rms = 0;
};

// What a PEFT adapter's config says.
struct AdapterInfo {
  std::string type{};
  std::string base{};
  std::optional<int64_t> rank{};
  std::optional<double> alpha{};
};

struct TENSORHAUL_API InspectResult {
  std::string path{};
  std::string format{};
  int64_t files = 0;
  std::string quant_method{};
  std::map<std::string, Subtotal> schemes{};
  int64_t parameters = 0;
  // Without the optimizer's and the trainer's state, and with tensors that share memory once.
  int64_t model_parameters = 0;
  int64_t stored_bytes = 0;
  int64_t dequantized_bytes = 0;
  std::map<std::string, Subtotal> subtrees{};
  std::map<std::string, std::string> metadata{};
  std::vector<SavedValue> values{};
  std::optional<AdapterInfo> adapter{};
  std::vector<InspectedTensor> tensors{};  // In natural order.
  std::vector<Outlier> outliers{};         // The farthest first.
  std::vector<std::string> warnings{};

  std::string Report(ReportStyle style = ReportStyle::kText, const TextOptions& text = {}) const;
};

// Describes a checkpoint. Without `stats` it reads no weights. One whose scheme is not supported is
// described as stored.
TENSORHAUL_API InspectResult Examine(const std::filesystem::path& path,
                                     const InspectOptions& options = {});

// The report of Examine, without statistics.
TENSORHAUL_API std::string Inspect(const std::filesystem::path& path,
                                   const SourceOptions& options = {},
                                   ReportStyle style = ReportStyle::kText);

}  // namespace tensorhaul
