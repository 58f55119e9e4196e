#include "tensorhaul/inspect.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "api/examining/layer_groups.h"
#include "api/examining/saved_values.h"
#include "api/examining/tallies.h"
#include "api/opened_checkpoint.h"
#include "api/ties.h"
#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "exec/locate.h"
#include "formats/hf_folder/index.h"
#include "model/renaming.h"
#include "model/run_parts.h"
#include "tensorhaul/error.h"
#include "views/arrange.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;

void Count(const TensorInfo& info, Subtotal& subtotal) {
  ++subtotal.tensors;
  subtotal.parameters += ElementCount(info.shape);
  subtotal.stored_bytes += info.stored_bytes;
}

// Counts what is stored too, since activations' scales belong to no tensor.
void CountFiles(std::span<const StoredPtr> tensors, InspectResult& result) {
  std::set<std::string_view> files;
  for (const StoredPtr& stored : tensors) {
    result.stored_bytes += stored->size_bytes();
    for (const Chunk& chunk : stored->chunks) files.insert(chunk.source->name());
  }
  result.files = std::max<int64_t>(std::ssize(files), 1);
}

// The subtrees are those of the first level at which the names part.
void CountSubtrees(InspectResult& result) {
  if (result.tensors.empty()) return;
  const std::string& first = result.tensors[0].info.name;
  size_t common = first.size();
  for (const InspectedTensor& tensor : result.tensors) {
    const auto end = std::ranges::mismatch(first, tensor.info.name).in1;
    common = std::min<size_t>(common, end - first.begin());
  }
  for (const InspectedTensor& tensor : result.tensors) {
    const std::string& name = tensor.info.name;
    Count(tensor.info, result.subtrees[name.substr(0, name.find('.', common))]);
  }
}

// Equal for tensors that share their stored elements, and empty if that cannot be told. It takes no
// read.
Dims PlaceInFiles(const LogicalTensor& tensor) {
  Dims place;
  for (const StoredPtr& stored : tensor.stored) {
    for (const Chunk& chunk : stored->chunks) {
      if (!chunk.locator) continue;
      const auto file = reinterpret_cast<intptr_t>(chunk.source.get());
      place.insert(place.end(), {file, chunk.locator->position(), ElementCount(chunk.box.shape)});
    }
  }
  return place.empty() ? api::TieKey(tensor) : place;
}

int64_t CountModel(std::span<const LogicalTensor> tensors, const std::string& select) {
  std::set<Dims> ties;
  int64_t parameters = 0;
  for (const LogicalTensor& tensor : tensors) {
    if (model::PartOfRun(JoinPath(select, tensor.name)) != model::RunPart::kModel) continue;
    const Dims key = PlaceInFiles(tensor);
    if (key.empty() || ties.insert(key).second) parameters += ElementCount(tensor.declared_shape());
  }
  return parameters;
}

void DescribeAdapter(const Catalog& catalog, InspectResult& result) {
  if (catalog.stem != "adapter_model" && !Contains(catalog.path, "adapter_model.")) return;
  const io::Location file =
      (catalog.folder.empty() ? io::Locate(catalog.path).parent() : catalog.folder) /
      "adapter_config.json";
  try {
    const Json config = formats::hf_folder::ReadJsonFile(file);
    result.adapter = {std::string(config["peft_type"].AsString().value_or("")),
                      std::string(config["base_model_name_or_path"].AsString().value_or("")),
                      config["r"].AsInt(), config["lora_alpha"].AsDouble()};
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    result.warnings.emplace_back(error.what());
  }
}

TensorStats StatsOf(const kernels::Tally& tally) {
  TensorStats stats{NAN, NAN, NAN, tally.nans, tally.infinities, tally.zeros};
  if (tally.finite == 0) return stats;
  stats.min = tally.min;
  stats.max = tally.max;
  stats.rms =
      static_cast<double>(std::sqrt(tally.squares / static_cast<long double>(tally.finite)));
  return stats;
}

bool HasStats(const LogicalTensor& tensor) {
  return api::WhyUnreadable(tensor).empty() && tensor.dtype < DType::kF4x2;
}

// Megatron stores the same tensor of all layers as one. This lists each layer, under the name that
// it has in Megatron's model.
void UnstackLayers(std::vector<LogicalTensor>& tensors, std::vector<InspectedTensor>& listed) {
  constexpr std::string_view kLayers = "decoder.layers.";
  constexpr int64_t kMostLayers = 1024;
  std::vector<LogicalTensor> layers;
  std::vector<InspectedTensor> listed_layers;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const LogicalTensor& tensor = tensors[i];
    const size_t end = tensor.name.find(kLayers) + kLayers.size();
    if (!Contains(tensor.name, kLayers) || ParseCount(tensor.name.substr(end, 1)) ||
        tensor.shape.size() < 2 || tensor.shape[0] > kMostLayers || tensor.shape[0] == 0 ||
        !HasStats(tensor) || api::IsExpanded(tensor)) {
      layers.push_back(std::move(tensors[i]));
      listed_layers.push_back(std::move(listed[i]));
      continue;
    }
    for (int64_t layer = 0; layer < tensor.shape[0]; ++layer) {
      layers.push_back(views::Indexed(tensor, 0, layer));
      TensorInfo& info = listed_layers.emplace_back(listed[i]).info;
      info.name.insert(end, fmt::format("{}.", layer));
      info.shape = layers.back().shape;
      info.stored_bytes /= tensor.shape[0];
    }
  }
  tensors = std::move(layers);
  listed = std::move(listed_layers);
}

// `tensors` are in the order of the result's.
void AddStats(std::vector<LogicalTensor> tensors, const InspectOptions& options,
              InspectResult& result) {
  exec::ChunkFinder chunks;
  for (const LogicalTensor& tensor : tensors) {
    if (HasStats(tensor)) chunks.Add(tensor);
  }
  chunks.Locate(options.job);
  UnstackLayers(tensors, result.tensors);
  std::vector<const LogicalTensor*> readable;
  for (const LogicalTensor& tensor : tensors) {
    if (HasStats(tensor)) readable.push_back(&tensor);
  }
  exec::IntegrityCheck integrity(options.source.verify);
  const std::vector<kernels::Tally> tallies = api::TallyTensors(readable, integrity, options.job);
  for (size_t i = 0; i < readable.size(); ++i)
    result.tensors[readable[i] - tensors.data()].stats = StatsOf(tallies[i]);
  std::ranges::stable_sort(result.tensors, NaturalLess,
                           [](const InspectedTensor& tensor) -> auto& { return tensor.info.name; });
  result.outliers = api::FindOutliers(result.tensors, options.select);
}

}  // namespace

InspectResult Examine(const std::filesystem::path& path, const InspectOptions& options) {
  const auto source = api::OpenedCheckpoint::Open(io::Locate(path), options.source, options.job);
  const Catalog& catalog = source.catalog;
  InspectResult result{.path = catalog.path,
                       .format = catalog.format,
                       .quant_method = source.quantization.config.method,
                       .metadata = catalog.metadata,
                       .warnings = catalog.warnings};
  if (std::string why = source.WhatStaysStored(); !why.empty())
    result.warnings.push_back(std::move(why));
  result.values = api::SavedValuesOf(catalog, options.select, result.warnings);

  std::vector<LogicalTensor> tensors = source.Understood();
  api::KeepSubtreeOrValues(tensors, options.select, result.values, catalog.path);
  model::Filter(tensors, options.include, options.exclude, catalog.path);
  std::ranges::sort(tensors, NaturalLess, &LogicalTensor::name);

  std::vector<StoredPtr> chosen;
  for (const LogicalTensor& tensor : tensors) {
    result.tensors.push_back({api::Describe(tensor), api::WhyUnreadable(tensor)});
    const TensorInfo& info = result.tensors.back().info;
    const int64_t elements = ElementCount(info.shape);
    result.parameters += elements;
    result.dequantized_bytes +=
        info.scheme.empty() ? info.stored_bytes : elements * ElementSize(info.dtype);
    if (!info.scheme.empty()) Count(info, result.schemes[info.scheme]);
    chosen.insert(chosen.end(), tensor.stored.begin(), tensor.stored.end());
  }
  const bool is_all = options.select.empty() && options.include.empty() && options.exclude.empty();
  CountFiles(is_all ? catalog.tensors : chosen, result);
  CountSubtrees(result);
  result.model_parameters = CountModel(tensors, options.select);
  DescribeAdapter(catalog, result);
  std::ranges::move(api::ReadCounters(tensors, options.select, options.job, result.warnings),
                    std::back_inserter(result.values));
  if (options.stats) AddStats(std::move(tensors), options, result);
  return result;
}

std::string Inspect(const std::filesystem::path& path, const SourceOptions& options,
                    ReportStyle style) {
  return Examine(path, {.source = options}).Report(style);
}

}  // namespace tensorhaul
