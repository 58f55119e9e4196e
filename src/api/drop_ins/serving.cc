#include "tensorhaul/internal/serving.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "api/checkpoint_state.h"
#include "api/conversion/conversion.h"
#include "api/ties.h"
#include "base/fail.h"
#include "exec/locate.h"
#include "formats/hf_folder/writer.h"
#include "io/memory_store.h"
#include "model/architecture.h"

namespace tensorhaul::internal {
namespace {

using views::LogicalTensor;

constexpr int64_t kMostSideFileBytes = 100'000'000;
constexpr int64_t kMostModuleBytes = 1'000'000'000;

// Some models refuse a head that they have no use for.
void DropTiedHead(std::vector<LogicalTensor>& tensors, const api::OpenedCheckpoint& source,
                  const JobOptions& job) {
  const auto head = std::ranges::find_if(tensors, api::IsLmHead);
  if (head == tensors.end()) return;
  const LogicalTensor* const embedding = api::EmbeddingShapedLike(*head, tensors);
  if (embedding == nullptr) return;
  exec::ChunkFinder chunks;
  chunks.Add(*head);
  chunks.Add(*embedding);
  chunks.Locate(job);
  if (api::SameValues(*head, *embedding, head->dtype, source.options.verify, job)) {
    tensors.erase(head);
    return;
  }
  Fail(ErrorKind::kInvalidArgument, source.catalog.path,
       "the config ties {} to {}, but their values differ, so the head would be lost; set "
       "tie_word_embeddings to false",
       Quoted(head->name), Quoted(embedding->name));
}

// A tied head is usually saved once, as the embedding.
void AddTiedHead(std::vector<LogicalTensor>& tensors, const Json& config) {
  const auto embedding =
      std::ranges::find(tensors, "model.embed_tokens.weight", &LogicalTensor::name);
  if (!model::TiesHead(config) || embedding == tensors.end() ||
      std::ranges::any_of(tensors, api::IsLmHead)) {
    return;
  }
  LogicalTensor head = *embedding;
  head.name = "lm_head.weight";
  tensors.push_back(std::move(head));
}

// The files of the subfolders that modules.json lists.
std::vector<std::string> FilesOfModules(const io::Location& folder) {
  const io::Location list = folder / "modules.json";
  const Json modules = Json::Parse(list.Open()->ReadAll(kMostSideFileBytes), list.key());
  std::vector<std::string> names;
  for (const Json::Member& module : modules.members()) {
    const std::string_view path = module.value["path"].AsString().value_or("");
    if (path.empty() || !folder.Inside(path, list.key()).IsFolder()) continue;
    for (const std::string& name : (folder / path).List()) {
      if ((folder / path / name).IsFile()) names.push_back(fmt::format("{}/{}", path, name));
    }
  }
  return names;
}

}  // namespace

Checkpoint OpenToServe(const std::filesystem::path& path, ConvertOptions options,
                       const ServedModel& model) {
  api::OpenedCheckpoint opened =
      api::OpenedCheckpoint::Open(io::Locate(path), options.source, options.job,
                                  /*keep_mxfp4_layout=*/false, io::Locate(options.config_from));
  // A run with a config beside it may need its layout, unlike a published model.
  if (options.config_from.empty() && opened.catalog.format != "safetensors" &&
      !opened.catalog.config.is_null()) {
    options.config_from = opened.catalog.folder.key();
  }
  const quant::Recognition& found = opened.quantization;
  const bool has_codes = !found.weights.empty() || !found.refusals.empty() || found.problem;
  options.dequantize = has_codes && !model.takes_codes;
  options.format = Format::kSafetensors;
  // The folder that is never written has the source's name, for the sake of messages.
  const io::Location nowhere(*io::MakeMemoryStore(), opened.catalog.path + " (as served)");
  const api::Conversion conversion(std::move(opened), nowhere, options);

  if (model.is_strict && !conversion.doubts().empty()) {
    Fail(ErrorKind::kInvalidArgument, "", "{}", fmt::join(conversion.doubts(), "\n"));
  }
  auto source = std::make_shared<api::OpenedCheckpoint>(conversion.source());
  source->catalog.warnings = conversion.Complete({}).warnings;
  std::vector<LogicalTensor> tensors = conversion.WrittenTensors();
  const bool may_differ = !options.config_from.empty() || has_codes;
  if (model.needs_codes && may_differ &&
      std::ranges::count(tensors, LogicalTensor::Role::kCodes, &LogicalTensor::role) == 0) {
    Fail(ErrorKind::kInvalidArgument, source->catalog.path,
         "the config is that of a quantized model, but these weights {}; serve them with the "
         "config of a plain one",
         conversion.dequantizes() ? "come dequantized from a layout or an adapter's merge"
                                  : "are not quantized");
  }
  if (model.head == ServedModel::Head::kTied) DropTiedHead(tensors, *source, options.job);
  if (model.head == ServedModel::Head::kOwn) AddTiedHead(tensors, source->catalog.config);
  return api::Composed(std::move(source), std::move(tensors));
}

std::map<std::string, std::string> ReadSideFiles(const std::filesystem::path& path,
                                                 const SourceOptions& options,
                                                 const JobOptions& job) {
  const Catalog catalog = api::OpenedCheckpoint::Open(io::Locate(path), options, job).catalog;
  std::map<std::string, std::string> files;
  if (catalog.folder.empty()) return files;
  std::vector<std::string> names = formats::hf_folder::ListSideFiles(catalog.folder).copied;
  if (!catalog.config_path.empty()) names.emplace_back("config.json");
  for (const std::string& name : names) {
    const io::SourcePtr file = catalog.folder.Inside(name, catalog.path).Open();
    // A larger one is no tokenizer or config, but a video or a data set.
    if (file->size() <= kMostSideFileBytes) files[name] = file->ReadAll(kMostSideFileBytes);
  }
  if (!files.contains("modules.json")) return files;
  for (const std::string& name : FilesOfModules(catalog.folder)) {
    files[name] = catalog.folder.Inside(name, catalog.path).Open()->ReadAll(kMostModuleBytes);
  }
  return files;
}

}  // namespace tensorhaul::internal
