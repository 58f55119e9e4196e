#include "api/output/save_plan.h"

#include <algorithm>
#include <set>

#include "api/conversion/exported_model.h"
#include "api/output/replace_rules.h"
#include "api/view.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "catalog/value_tree.h"
#include "exec/locate.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/reader.h"
#include "formats/hf_folder/writer.h"
#include "model/config_dtype.h"
#include "quant/companions.h"
#include "quant/config.h"

namespace tensorhaul::api {
namespace {

using Placed = GivenTensors::Placed;
using views::LogicalTensor;

// Not every narrow matrix holds codes, but one with a scale in its module does.
const Placed* FindScale(std::span<const Placed> tensors) {
  const auto split = [](std::string_view name) {
    const size_t leaf = name.rfind('.') + 1;
    return std::pair(name.substr(0, leaf), name.substr(leaf));
  };
  std::set<std::string, std::less<>> near_codes;
  for (const auto& [tensor, dtype] : tensors) {
    if (tensor.shape.size() < 2 || !CanHoldCodes(tensor.dtype)) continue;
    near_codes.emplace(split(tensor.name).first);
    near_codes.emplace(tensor.name + ".");
  }
  const auto scale = std::ranges::find_if(tensors, [&](const Placed& one) {
    const auto [module, leaf] = split(one.tensor.name);
    return one.dtype != one.tensor.dtype && near_codes.contains(module) && quant::IsLikeScale(leaf);
  });
  return scale == tensors.end() ? nullptr : &*scale;
}

// Returns the folder that the config was borrowed from, if it was.
io::Location AddModelFiles(const Destination& target, const SaveOptions& options,
                           const internal::ModelFiles& model, bool is_quantized,
                           OutputSpec& output) {
  output.stem = model.stem;
  output.text_files = model.texts;
  io::Location base;
  if (const auto own = output.text_files.extract("config.json")) {
    output.config = Json::Parse(own.mapped(), "the model's config");
  }
  if (!options.config_from.empty()) {
    output.side_folder = formats::hf_folder::ModelFolderAt(io::Locate(options.config_from));
    output.side_files = formats::hf_folder::ListSideFiles(output.side_folder).copied;
    std::erase_if(output.side_files, [&](const std::string& name) {
      return output.text_files.contains(name) || (!is_quantized && quant::IsConfigFileName(name));
    });
    if (output.config.is_null()) {
      base = output.side_folder;
      output.config = formats::hf_folder::ReadJsonFile(base / "config.json");
      output.config.Erase("transformers_weights");
    }
  } else if (output.config.is_null() && options.dtype) {
    if (Json kept = ConfigInFolder(target.path()); !kept["model_type"].is_null()) {
      output.config = std::move(kept);
    }
  }
  if (!is_quantized) quant::EraseFromModelConfig(output.config);
  if (options.dtype) model::SetConfigDType(output.config, *options.dtype);
  return base;
}

}  // namespace

void GivenTensors::Add(const std::string& name, LogicalTensor tensor) {
  if (!tensors_.emplace(name, std::move(tensor)).second) {
    Fail(ErrorKind::kInvalidArgument, path_, "two tensors would be named {}", Quoted(name));
  }
}

void GivenTensors::Add(std::span<const std::pair<std::string, View>> views, const JobOptions& job) {
  exec::ChunkFinder chunks;
  for (const auto& [name, view] : views) {
    const LogicalTensor& tensor = view.state().tensor;
    Add(name, tensor);
    for (const StoredPtr& stored : tensor.stored) {
      if (std::ranges::none_of(stored->chunks, &Chunk::is_unlocated)) continue;
      chunks.Add(tensor);
      break;
    }
    verifies_ = verifies_ || view.state().source->options.verify;
  }
  chunks.Locate(job);
}

std::vector<Placed> GivenTensors::Place(Value& tree, Format format,
                                        const SaveOptions& options) const {
  CheckCastsFloats(options.dtype);
  UniqueNames names;
  std::vector<std::string> unused;
  std::vector<Placed> placed;
  VisitTensors(tree, "", [&](Value& leaf, const std::string& dotted) {
    const auto found = tensors_.find(leaf.text);
    if (found == tensors_.end()) {
      Fail(ErrorKind::kInvalidArgument, path_, "the tree names tensor {}, which is not given",
           Quoted(leaf.text));
    }
    const DType own = found->second.dtype;
    placed.push_back({found->second, IsWideFloat(own) ? options.dtype.value_or(own) : own});
    // Only a torch.save file keeps apart two paths that are spelled alike.
    leaf.text = format == Format::kTorch ? names.Claim(dotted, path_, unused) : dotted;
    placed.back().tensor.name = leaf.text;
  });
  if (const Placed* scale = options.dtype ? FindScale(placed) : nullptr) {
    Fail(ErrorKind::kInvalidArgument, path_,
         "dtype would change the scales of a quantized model, such as {}; save it as it is, and "
         "convert that",
         Quoted(scale->tensor.name));
  }
  if (format != Format::kSafetensors) return placed;
  if (const auto plain = PathsOfPlainValues(tree); !plain.empty()) {
    Fail(ErrorKind::kInvalidArgument, path_,
         "safetensors holds only tensors, so not {}; save to a .pt file instead, or as \"dcp\"",
         QuotedList(plain));
  }
  return placed;
}

WritePlan PlanSave(const Destination& target, Value tree, std::vector<Placed> tensors,
                   const SaveOptions& options, const internal::ModelFiles& model) {
  const std::string& path = target.path().key();
  const bool is_safetensors = target.format() == Format::kSafetensors;
  OutputSpec output;
  output.metadata = options.metadata;
  output.tree = std::move(tree);
  output.max_shard_size = options.max_shard_size;
  io::Location base;
  if (is_safetensors && target.is_folder()) {
    // FSDP gives the other ranks an empty state dict, which would replace rank 0's model.
    if (tensors.empty()) {
      Fail(ErrorKind::kInvalidArgument, path, "there are no tensors, so the model would be empty");
    }
    const bool is_quantized = std::ranges::any_of(tensors, [](const Placed& one) {
      return formats::hf_folder::MayBeQuantized(one.tensor.name, one.dtype, one.tensor.shape);
    });
    base = AddModelFiles(target, options, model, is_quantized, output);
  }
  std::vector<LogicalTensor> listed;
  for (auto& [tensor, dtype] : tensors) {
    listed.push_back({.name = tensor.name, .shape = tensor.declared_shape(), .role = tensor.role});
    output.parameters += ElementCount(tensor.declared_shape());
    output.Add(std::move(tensor), dtype, std::ssize(output.tensors));
  }
  std::vector<std::string> warnings;
  if (is_safetensors)
    ExportedModel(target, output.config, base, output.stem).Check(listed, {}, warnings);
  WritePlan plan = PlanOutput(target, std::move(output));
  plan.result.warnings.insert(plan.result.warnings.begin(), warnings.begin(), warnings.end());
  return plan;
}

}  // namespace tensorhaul::api
