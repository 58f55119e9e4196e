#include "api/adapters.h"

#include <algorithm>

#include "api/naming_path.h"
#include "api/ties.h"
#include "base/fail.h"
#include "base/text.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/reader.h"
#include "model/lora/merge.h"

namespace tensorhaul::api {
namespace {

using model::AdapterTensors;
using views::LogicalTensor;

struct AdapterFiles {
  io::Location config;
  io::Location weights{};  // Empty if there are none.
};

AdapterFiles FindFiles(const io::Location& given) {
  const bool is_file = given.IsFile();
  const io::Location folder = is_file ? given.parent() : formats::hf_folder::ResolveHubCache(given);
  AdapterFiles files{is_file && given.extension() == ".json" ? given
                                                             : folder / "adapter_config.json"};
  if (!files.config.IsFile()) {
    Fail(ErrorKind::kNotFound, given.key(),
         "{}; --merge-lora (merge_lora= in Python) takes the folder that peft saved",
         given.Exists() ? "has no adapter_config.json" : "does not exist");
  }
  for (const std::string_view name : {"adapter_model.bin", "adapter_model.safetensors"}) {
    if ((folder / name).IsFile()) files.weights = folder / name;
  }
  if (is_file && given.extension() != ".json") files.weights = given;
  return files;
}

// Whether both have the same lora_B factors, when compared in the narrower of their dtypes.
bool AreSame(const AdapterTensors& run, const AdapterTensors& file, const JobOptions& job) {
  const auto factors = [](const AdapterTensors& adapter) {
    std::vector<const LogicalTensor*> all;
    for (const auto& [key, parts] : adapter.modules) {
      if (parts.b) all.push_back(&*parts.b);
    }
    return all;
  };
  return std::ranges::equal(
      factors(run), factors(file), [&](const LogicalTensor* own, const LogicalTensor* other) {
        const DType narrower =
            ElementSize(own->dtype) < ElementSize(other->dtype) ? own->dtype : other->dtype;
        return own->shape == other->shape && SameValues(*own, *other, narrower, false, job);
      });
}

}  // namespace

std::vector<LogicalTensor> MergeAdapter(std::vector<LogicalTensor> tensors,
                                        OpenedCheckpoint& source, const io::Location& adapter,
                                        const JobOptions& job, std::vector<std::string>& warnings,
                                        std::optional<DType> dequantize_dtype) {
  Catalog& catalog = source.catalog;
  AdapterFiles files = FindFiles(adapter);
  const model::LoraConfig lora(formats::hf_folder::ReadJsonFile(files.config), files.config.key());
  if (dequantize_dtype == DType::kBF16 || dequantize_dtype == DType::kF16 ||
      dequantize_dtype == DType::kF32) {
    for (LogicalTensor& tensor : tensors) {
      if (tensor.role == LogicalTensor::Role::kDequantized) tensor.dtype = *dequantize_dtype;
    }
  }
  AdapterTensors parts =
      NamingPath(catalog.path, [&] { return AdapterTensors::TakeFrom(tensors); });
  const bool is_in_source = !parts.modules.empty();
  if (!is_in_source && files.weights.empty()) {
    if (!adapter.IsFolder() || adapter.List().size() == 1) {
      Fail(ErrorKind::kNotFound, adapter.key(),
           "there is no adapter_model.safetensors, and {} holds no adapter either",
           Quoted(catalog.path));
    }
    // A run may have saved only what it trained.
    files.weights = adapter;
  }
  if (!files.weights.empty() && !(is_in_source && files.config.key() == adapter.key())) {
    const OpenedCheckpoint file =
        OpenedCheckpoint::Open(files.weights, {.verify = source.options.verify}, job);
    AdapterTensors saved =
        NamingPath(files.weights.key(), [&] { return AdapterTensors::OfFile(file.Dequantized()); });
    if (is_in_source && !AreSame(parts, saved, job)) {
      Fail(ErrorKind::kAmbiguous, catalog.path,
           "holds another adapter than {}; to merge its own, pass only the adapter_config.json",
           Quoted(files.weights.key()));
    }
    if (!is_in_source) parts = std::move(saved);
    // The output must not replace these either.
    catalog.tensors.insert(catalog.tensors.end(), file.catalog.tensors.begin(),
                           file.catalog.tensors.end());
  }
  const std::string path = is_in_source ? catalog.path : files.weights.key();
  if (parts.modules.empty()) Fail(ErrorKind::kInvalidArgument, path, "holds no lora_A or lora_B");
  std::vector<std::string> own;
  try {
    tensors = model::MergeLora(std::move(tensors), parts, lora, catalog.config, own);
  } catch (const Error& error) {
    // The config's errors name it already.
    if (Contains(error.what(), ".json: ")) throw;
    throw Error(error.kind(), path, error.what(), error.system_error());
  }
  for (const std::string& warning : own)
    warnings.push_back(Printable(WithoutSecrets(path)) + ": " + warning);
  source.is_merged = true;
  catalog.tree = nullptr;
  return tensors;
}

void MergeAdapter(OpenedCheckpoint& source, const io::Location& adapter, const JobOptions& job) {
  if (adapter.empty()) return;
  source.composed =
      MergeAdapter(source.Dequantized(), source, adapter, job, source.catalog.warnings);
}

}  // namespace tensorhaul::api
