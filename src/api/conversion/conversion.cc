#include "api/conversion/conversion.h"

#include <algorithm>
#include <unordered_set>

#include "api/adapters.h"
#include "api/naming_path.h"
#include "api/ties.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "catalog/files_read.h"
#include "catalog/value_tree.h"
#include "exec/locate.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/writer.h"
#include "model/config_dtype.h"
#include "model/experts.h"
#include "model/tree_renaming.h"
#include "plan/request.h"
#include "quant/schemes/torchao.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;
using Role = LogicalTensor::Role;

void CheckDTypes(const ConvertOptions& options) {
  if (options.dequantize_dtype && !IsWideFloat(*options.dequantize_dtype)) {
    Fail(ErrorKind::kInvalidArgument, "", "weights dequantize to bf16, f16 or f32, not to {}",
         DTypeName(*options.dequantize_dtype));
  }
  CheckCastsFloats(options.dtype);
  if (options.dtype && options.dequantize_dtype && options.dtype != options.dequantize_dtype) {
    Fail(ErrorKind::kInvalidArgument, "", "dtype is {} but dequantize is {}; give only one of them",
         DTypeName(*options.dtype), DTypeName(*options.dequantize_dtype));
  }
}

bool IsQuantized(const LogicalTensor& tensor) { return tensor.role == Role::kDequantized; }

Destination TargetOf(const io::Location& path, const ConvertOptions& options,
                     const Catalog& source) {
  return {path, options.format,
          options.force ? Destination::Replace::kCheckpoint : Destination::Replace::kNothing,
          &source};
}

ExportedModel ModelOf(const Destination& target, const ConvertOptions& options,
                      const Catalog& source) {
  return {target, source.config, options.config_from.empty() ? io::Location() : source.folder,
          source.stem};
}

}  // namespace

Conversion::Conversion(const io::Location& source, const io::Location& destination,
                       const ConvertOptions& options)
    : Conversion(
          OpenedCheckpoint::Open(source, options.source, options.job, /*keep_mxfp4_layout=*/false,
                                 io::Locate(options.config_from)),
          destination, options) {}

Conversion::Conversion(OpenedCheckpoint source, const io::Location& destination,
                       const ConvertOptions& options)
    : source_(std::move(source)),
      target_(TargetOf(destination, options, source_.catalog)),
      options_(options),
      model_(ModelOf(target_, options, source_.catalog)),
      layout_(source_, options),
      renamer_(options.rename),
      dequantize_(options.dequantize || options.dequantize_dtype || options.dtype ||
                  options.quantize || source_.composed || !options.merge_lora.empty()),
      warnings_(source_.catalog.warnings) {
  CheckDTypes(options);
  if (!options.quantize && (!options.keep.empty() || !options.default_keep)) {
    Fail(ErrorKind::kInvalidArgument, "",
         "keep and default-keep have a meaning only with quantize");
  }
  for (const quant::Weight& weight : source_.quantization.weights)
    weights_[weight.stored[0].get()] = &weight;
  ChooseTensors();
  CheckNotEmpty();
  if (options.dequantize || options.dequantize_dtype) WarnIfNothingIsQuantized();
}

void Conversion::CheckNotEmpty() {
  if (!tensors_.empty()) return;
  // A file of other values, such as a scheduler's state, can still change its format.
  if (target_.format() == Format::kSafetensors || !options_.config_from.empty() ||
      !source_.catalog.tree) {
    Fail(ErrorKind::kInvalidArgument, source_.catalog.path,
         "holds no tensors, so the output would be empty");
  }
  warnings_.push_back(Printable(source_.catalog.path) + ": holds no tensors, only other values");
}

void Conversion::WarnIfNothingIsQuantized() {
  if (std::ranges::any_of(tensors_, IsQuantized)) return;
  std::vector<std::string> narrow;
  for (const LogicalTensor& tensor : tensors_) {
    if (tensor.shape.size() > 1 && CanHoldCodes(tensor.dtype)) narrow.push_back(tensor.name);
  }
  warnings_.push_back(fmt::format(
      "{}: there is nothing to dequantize{}", Printable(source_.catalog.path),
      narrow.empty() ? "; --dtype (dtype= in Python) casts plain tensors"
                     : ", since no scale was found for these 8-bit or packed tensors, which may "
                       "still be codes: " +
                           QuotedList(narrow, 4)));
}

std::vector<LogicalTensor> Conversion::Filter() {
  if (options_.include.empty() && options_.exclude.empty()) return {};
  std::vector<LogicalTensor> dropped;
  dropped.reserve(tensors_.size());
  for (const LogicalTensor& tensor : tensors_) {
    dropped.push_back({.name = tensor.name, .shape = tensor.declared_shape(), .role = tensor.role});
  }
  model::Filter(tensors_, options_.include, options_.exclude, source_.catalog.path);
  std::unordered_set<std::string_view> kept;
  for (const LogicalTensor& tensor : tensors_) kept.insert(tensor.name);
  std::erase_if(dropped, [&](const LogicalTensor& tensor) { return kept.contains(tensor.name); });
  for (LogicalTensor& tensor : dropped) tensor.name = renamer_.Apply(std::move(tensor.name));
  return dropped;
}

void Conversion::MergeLora() {
  tensors_ =
      MergeAdapter(std::move(tensors_), source_, io::Locate(options_.merge_lora), options_.job,
                   warnings_, options_.dtype ? options_.dtype : options_.dequantize_dtype);
  // The adapter's files are now a source too, and the config may have changed.
  target_ = TargetOf(target_.path(), options_, source_.catalog);
  model_ = ModelOf(target_, options_, source_.catalog);
}

void Conversion::ChooseTensors() {
  const std::string& path = source_.catalog.path;
  tensors_ = dequantize_ ? source_.Dequantized() : source_.Understood();
  layout_.Choose(tensors_, renamer_, model_.reference(), warnings_);
  if (layout_.is_chosen() && !std::exchange(dequantize_, true)) tensors_ = source_.Dequantized();
  if (!dequantize_ && !source_.WhatStaysStored().empty()) {
    if (const std::string why = source_.WhatStaysStored(/*only_damage=*/true); !why.empty()) {
      warnings_.push_back("copied as stored: " + why);
    }
    if (!options_.include.empty() || !options_.exclude.empty() || !renamer_.empty()) {
      warnings_.emplace_back(
          "the quantization scheme is unknown, so patterns matched the stored names, and a scale "
          "did not follow its weight");
    }
  }
  for (const StoredPtr& scale : source_.quantization.activation_scales) {
    if (!dequantize_) tensors_.emplace_back(LogicalTensor::Of(scale)).role = Role::kCompanion;
  }
  if (!options_.select.empty()) model::KeepSubtree(tensors_, options_.select, path);
  layout_.Apply(tensors_, warnings_);
  if (!options_.merge_lora.empty()) MergeLora();
  // A filter may drop the partner that shows how a fused tensor is laid out.
  const model::Splittable splittable = options_.experts == ExpertLayout::kSplit
                                           ? model::Experts(tensors_, {}).JudgePairs()
                                           : model::Splittable();
  std::vector<LogicalTensor> dropped = Filter();
  layout_.DropTheRest(tensors_);
  for (const LogicalTensor& tensor : tensors_) plan::FailIfRefused(tensor);
  if (const auto& saved = source_.catalog.tree; saved && !layout_.is_chosen()) {
    tree_ = dequantize_ ? source_.DequantizedTree() : *saved;
    if (!options_.select.empty()) tree_ = SelectSubtree(tree_, options_.select);
  }
  if (!renamer_.empty()) renamer_.Apply(tensors_, model::NamesOfPlainValues(tree_), path);
  unwrapping_ = model_.Unwrap(tensors_, dropped, warnings_);
  if (options_.experts) {
    model::RegroupExperts(tensors_, options_.experts == ExpertLayout::kFused, splittable,
                          source_.catalog, warnings_);
  }
  std::ranges::stable_sort(tensors_, NaturalLess, &LogicalTensor::name);
  model_.Check(tensors_, dropped, doubts_,
               dequantize_ && source_.quantization.config.family == "mlx");
  warnings_.insert(warnings_.end(), doubts_.begin(), doubts_.end());
}

std::optional<views::BlockLayout> Conversion::BlockLayoutOf(const LogicalTensor& tensor) const {
  if (quantizer_) return quantizer_->BlockLayoutOf(tensor);
  if (!IsQuantized(tensor) || dequantize_) return std::nullopt;
  return views::LayoutOf(*weights_.at(tensor.stored[0].get()));
}

std::vector<LogicalTensor> Conversion::StoredPieces(const LogicalTensor& tensor) const {
  const quant::Weight& weight = *weights_.at(tensor.stored[0].get());
  return NamingPath(source_.catalog.path, [&] {
    std::vector<LogicalTensor> pieces = views::StoredForm(tensor, weight);
    for (size_t i = 0; i < pieces.size(); ++i) {
      pieces[i].name = quant::FollowRename(weight, *weight.stored[i], tensor.name, "");
      pieces[i].dtype = weight.stored[i]->dtype;
      pieces[i].role = i == 0 ? Role::kCodes : Role::kCompanion;
    }
    return pieces;
  });
}

std::vector<LogicalTensor> Conversion::WrittenTensors() const {
  std::vector<LogicalTensor> written;
  for (const LogicalTensor& tensor : tensors_) {
    if (IsQuantized(tensor) && !dequantize_) {
      std::ranges::move(StoredPieces(tensor), std::back_inserter(written));
    } else {
      written.push_back(tensor);
    }
  }
  return written;
}

void Conversion::AddTensors(OutputSpec& output) {
  int64_t group = 0;
  for (const LogicalTensor& tensor : tensors_) {
    output.parameters += ElementCount(tensor.declared_shape());
    ++group;
    if (IsQuantized(tensor) && !dequantize_) {
      for (const LogicalTensor& piece : StoredPieces(tensor)) output.Add(piece, piece.dtype, group);
      continue;
    }
    DType dtype =
        IsQuantized(tensor) ? options_.dequantize_dtype.value_or(tensor.dtype) : tensor.dtype;
    if (options_.dtype && tensor.follows_dtype()) dtype = *options_.dtype;
    if (const auto problem = plan::CheckDType(tensor, dtype)) {
      throw Error(ErrorKind::kInvalidArgument, source_.catalog.path, *problem);
    }
    if (quantizer_) {
      quantizer_->Add(output, tensor, dtype, group);
    } else {
      output.Add(tensor, dtype, group);
    }
  }
}

std::string Conversion::Unselected(const std::string& name) const {
  const std::string prefix = options_.select.empty() ? "" : options_.select + ".";
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

std::string Conversion::NewName(const std::string& name) const {
  return unwrapping_.Apply(renamer_.Apply(Unselected(name)));
}

void Conversion::AddTree(OutputSpec& output) {
  output.tree = std::move(tree_);
  const bool keeps_tree = target_.format() != Format::kSafetensors &&
                          source_.catalog.tree != nullptr && !layout_.is_chosen();
  if (!keeps_tree || renamer_.empty() || !output.tree.is_dict()) return;
  // Tensors that were dropped must not stand in the way of those that take their names.
  std::vector<std::string> kept;
  for (const LogicalTensor& tensor : tensors_) {
    for (const StoredPtr& stored : tensor.stored) kept.push_back(Unselected(stored->name));
  }
  KeepTensors(output.tree, kept);
  model::RenameTree(output.tree, renamer_, source_.catalog.path);
}

void Conversion::AddConfig(OutputSpec& output, bool with_config) {
  output.metadata = source_.catalog.metadata;
  quant::EraseFromMetadata(output.metadata);
  if (with_config) output.config = source_.catalog.config;
  output.config.Erase("transformers_weights");

  const bool any_quantized = std::ranges::any_of(tensors_, IsQuantized);
  if (dequantize_) {
    quant::EraseWeightNotes(output.metadata);
    quant::EraseFromModelConfig(output.config);
    const auto dtype =
        options_.dtype || !any_quantized ? options_.dtype : options_.dequantize_dtype;
    if (dtype) model::SetConfigDType(output.config, *dtype);
    return;
  }
  const bool borrowed = !options_.config_from.empty();
  quant::RenameWeightNotes(output.metadata,
                           [this](const std::string& name) { return NewName(name); });
  if (borrowed && !any_quantized && source_.WhatStaysStored().empty()) {
    quant::EraseFromModelConfig(output.config);
    return;
  }
  quant::Config config = source_.quantization.config;
  // A block size that only the caller knew must not be lost.
  const bool adds_block = any_quantized && source_.options.block_size && config.method != "mxfp8" &&
                          config.json["weight_block_size"].is_null();
  if (adds_block) {
    if (config.json.is_null()) config.json = Json::Object();
    if (config.method.empty()) config.method = "fp8";
    const auto [rows, columns] = *source_.options.block_size;
    config.json.Set("weight_block_size", Json::Ints({rows, columns}));
  }
  // A borrowed config has the output's names already.
  const bool renames =
      !renamer_.empty() || !options_.select.empty() || !unwrapping_.parts().empty();
  if (!borrowed && renames) RenameModules(output, config);
  const Json* const own = quant::FindInModelConfig(output.config);
  const bool in_side_file = with_config && config.path != source_.catalog.path &&
                            config.path != source_.catalog.config_path;
  if ((own == nullptr && !in_side_file) || adds_block || config.path == source_.catalog.path) {
    quant::Embed(config, output.metadata);
  }
}

void Conversion::RenameModules(OutputSpec& output, quant::Config& config) {
  const Catalog& catalog = source_.catalog;
  const auto comfy = output.metadata.find(quant::kComfyMetadataKey);
  if (config.json.is_null() && comfy == output.metadata.end()) return;
  quant::ModuleRenamer& modules =
      module_renamer_.emplace(catalog.tensors, source_.quantization.weights,
                              [this](const std::string& name) { return NewName(name); });
  modules.Apply(config.json);
  if (Json* own = quant::FindInModelConfig(output.config)) modules.Apply(*own);
  quant::UpdateSecondCopy(output.config);
  if (comfy != output.metadata.end()) {
    Json layers = Json::Parse(comfy->second, catalog.path);
    modules.Apply(layers);
    comfy->second = layers.Dump();
  }
  if (const auto left = modules.expressions(); !left.empty()) {
    warnings_.push_back(
        fmt::format("{}: regular expressions do not follow new names, so check these: {}",
                    Printable(config.path), QuotedList(left)));
  }
}

bool Conversion::AddRenamedConfig(OutputSpec& output, const std::string& name) {
  if (!module_renamer_) return false;
  try {
    Json config = formats::hf_folder::ReadJsonFile(source_.catalog.folder / name);
    module_renamer_->Apply(config);
    output.edited_side_files[name] = std::move(config);
    return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    warnings_.push_back(std::string(error.what()) + "; it is copied as it is");
    return false;
  }
}

void Conversion::AddSideFiles(OutputSpec& output) {
  const Catalog& catalog = source_.catalog;
  if (catalog.folder.empty()) return;
  formats::hf_folder::SideFiles side = formats::hf_folder::ListSideFiles(catalog.folder);
  std::erase_if(side.copied, [&](const std::string& name) {
    if (name == "params.json" && source_.quantization.config.path.ends_with(name)) {
      return !dequantize_ && AddRenamedConfig(output, name);
    }
    return quant::IsConfigFileName(name) && (dequantize_ || AddRenamedConfig(output, name));
  });
  // With this file there, transformers would look for an adapter to add.
  if (source_.is_merged) std::erase(side.copied, "adapter_config.json");
  // Mistral's own config.
  if (dequantize_ && std::erase(side.copied, "params.json") > 0) {
    output.edited_side_files["params.json"] =
        formats::hf_folder::ReadJsonFile(catalog.folder / "params.json");
    quant::EraseFromModelConfig(output.edited_side_files["params.json"]);
  }
  const FilesRead read(catalog);
  const auto was_read = [&](const std::string& name) { return read.Include(catalog.folder, name); };
  std::erase_if(side.copied, was_read);
  std::erase_if(side.skipped, was_read);
  if (!side.skipped.empty() && options_.config_from.empty()) {
    warnings_.push_back(fmt::format("{}: other weights were not copied: {}",
                                    Printable(catalog.folder.key()), QuotedList(side.skipped)));
  }
  output.side_folder = catalog.folder;
  output.side_files = std::move(side.copied);
}

OutputSpec Conversion::MakeOutputSpec() {
  exec::ChunkFinder chunks;
  for (const LogicalTensor& tensor : tensors_) chunks.Add(tensor);
  chunks.Locate(options_.job);
  const Format format = target_.format();
  const bool with_config = target_.is_folder();
  OutputSpec output;
  output.stem = layout_.is_chosen() ? "model" : source_.catalog.stem;
  output.max_shard_size = options_.max_shard_size;
  AddConfig(output, with_config);
  const Catalog& catalog = source_.catalog;
  const bool borrowed = !options_.config_from.empty();
  if (with_config) {
    AddSideFiles(output);
  } else if (borrowed || (format == Format::kTorch && !catalog.config.is_null())) {
    warnings_.push_back(
        Printable(catalog.config_path) +
        ": one file cannot hold this config or the side files, so they are left out");
  }
  // A Hugging Face folder in safetensors is as transformers expects it already.
  if (format == Format::kSafetensors &&
      (borrowed || source_.is_merged || layout_.is_chosen() || catalog.format != "safetensors")) {
    DropOrUntieHead(tensors_, output.config, model_.reference(), options_.job, warnings_);
  }
  output.index_metadata = catalog.index_metadata;
  AddTree(output);
  if (options_.quantize) quantizer_.emplace(tensors_, source_, options_, warnings_);
  AddTensors(output);
  if (quantizer_) quantizer_->AddConfig(output);
  return output;
}

WriteResult Conversion::Complete(WriteResult result) const {
  result.warnings.insert(result.warnings.begin(), warnings_.begin(), warnings_.end());
  result.layout = layout_.name();
  if (quantizer_) result.quantization_errors = quantizer_->Errors();
  return result;
}

}  // namespace tensorhaul::api
