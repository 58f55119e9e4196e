#include "api/opened_checkpoint.h"

#include <algorithm>
#include <unordered_set>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "base/text.h"
#include "exec/job.h"
#include "exec/locate.h"
#include "formats/hf_folder/reader.h"
#include "formats/registry.h"
#include "formats/torch/subclasses.h"
#include "io/interruption.h"
#include "io/store.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;
using Role = LogicalTensor::Role;

// What a tensor that is not plain belongs to. A weight or a refusal is set only for its first.
struct Owner {
  const quant::Weight* weight = nullptr;
  const quant::Refusal* refusal = nullptr;
  bool is_refused = false;
};
using Owners = FlatMap<const StoredTensor*, Owner>;

Owners FindOwners(const quant::Recognition& quantization) {
  Owners owners(2 * quantization.weights.size());
  for (const quant::Weight& weight : quantization.weights) {
    for (const StoredPtr& stored : weight.stored) {
      owners.Insert(stored.get(), {.weight = stored == weight.stored.front() ? &weight : nullptr});
    }
  }
  for (const quant::Refusal& refusal : quantization.refusals) {
    for (const StoredPtr& stored : refusal.stored) {
      owners.Insert(stored.get(),
                    {nullptr, stored == refusal.stored.front() ? &refusal : nullptr, true});
    }
  }
  for (const StoredPtr& scale : quantization.activation_scales) owners.Insert(scale.get(), {});
  return owners;
}

LogicalTensor ToLogical(const quant::Weight& weight, DType dtype) {
  LogicalTensor tensor =
      LogicalTensor::Of(weight.name, weight.dtype.value_or(dtype), weight.encoding);
  tensor.scheme = weight.scheme;
  tensor.stored = weight.stored;
  if (!weight.transposed) return tensor;
  const size_t rank = tensor.shape.size();
  return views::Transposed(std::move(tensor), rank - 2, rank - 1);
}

// It has the shape of its codes, which is not the weight's if they are packed.
LogicalTensor Unreadable(const quant::Refusal& refusal, DType dtype) {
  LogicalTensor tensor = LogicalTensor::Of(std::make_shared<const StoredTensor>(
      StoredTensor{.name = refusal.name,
                   .dtype = dtype,
                   .shape = refusal.stored.front()->shape,
                   .unreadable = refusal.error.what(),
                   .is_damaged = refusal.error.kind() != ErrorKind::kUnsupported}));
  tensor.scheme = "unknown";
  return tensor;
}

LogicalTensor StoredPart(const StoredPtr& stored, const Owner& owner) {
  LogicalTensor tensor = LogicalTensor::Of(stored);
  tensor.role =
      owner.weight != nullptr || owner.refusal != nullptr ? Role::kCodes : Role::kCompanion;
  return tensor;
}

std::vector<LogicalTensor> ListValues(const OpenedCheckpoint& source, bool refused_as_stored) {
  const quant::Recognition& quantization = source.quantization;
  if (quantization.problem) throw Error(*quantization.problem);
  const Owners owners = FindOwners(quantization);
  std::vector<LogicalTensor> tensors;
  tensors.reserve(source.catalog.tensors.size() - owners.size() + quantization.weights.size());
  for (const StoredPtr& stored : source.catalog.tensors) {
    const Owner* const owner = owners.Find(stored.get());
    if (owner == nullptr) {
      tensors.push_back(LogicalTensor::Of(stored));
    } else if (owner->weight != nullptr) {
      tensors.push_back(ToLogical(*owner->weight, quantization.config.dtype));
    } else if (owner->is_refused && refused_as_stored) {
      tensors.push_back(StoredPart(stored, *owner));
    } else if (owner->refusal != nullptr) {
      tensors.push_back(Unreadable(*owner->refusal, quantization.config.dtype));
    }
  }
  return tensors;
}

// The tensors stay quantized as their own config says, if they have one.
void BorrowConfig(const io::Location& from, Catalog& catalog) {
  quant::Config own = quant::Config::Find(catalog);
  formats::AdoptModelFolder(formats::hf_folder::ModelFolderAt(from), catalog);
  if (own.json.is_null()) return;
  quant::EraseFromModelConfig(catalog.config);
  catalog.config.Set("quantization_config", own.json.Set("quant_method", Json::String(own.method)));
}

// Where the scheme is unknown, only what is evidently a plain parameter may be cast.
Role RoleUnderUnknownScheme(const LogicalTensor& tensor) {
  if (!IsWideFloat(tensor.dtype) && tensor.shape.size() > 1) return Role::kCodes;
  return tensor.name.ends_with("weight") || tensor.name.ends_with("bias") ? Role::kPlain
                                                                          : Role::kCompanion;
}

// For a local path that is missing, and looks like a URL or the hub's ORG/NAME.
std::string AdviceIfRemote(const io::Location& path) {
  const std::string& text = path.key();
  if (path.store().is_remote()) return {};
  if (Contains(text, ":/")) {
    return "a URL must be a string that starts with s3://, gs://, hf://, https:// or http://; from "
           "anywhere else, download it first";
  }
  if (std::ranges::count(text, '/') != 1 || path.parent().Exists()) return {};
  return fmt::format("if this is a model of the hub, hf://{} reads it without a download",
                     Printable(text));
}

}  // namespace

OpenedCheckpoint OpenedCheckpoint::Open(const io::Location& path, const SourceOptions& options,
                                        const JobOptions& job, bool keep_mxfp4_layout,
                                        const io::Location& config_from) {
  OpenedCheckpoint source;
  const auto loop = [&](int64_t count, const auto& read) {
    exec::ReadHeaders(count, read, job, path.store().is_remote());
  };
  exec::Job opening(job, 0);
  const io::ScopedPoll waiting([&] { opening.Poll(); });
  try {
    formats::ReadCheckpoint(path, options, loop, [&](Catalog catalog) {
      if (!config_from.empty()) BorrowConfig(config_from, catalog);
      source = {std::move(catalog), {}, options};
      source.quantization =
          quant::Recognise(source.catalog, {options.block_size, keep_mxfp4_layout});
    });
  } catch (const Error& error) {
    const std::string advice = error.kind() == ErrorKind::kNotFound ? AdviceIfRemote(path) : "";
    if (advice.empty()) throw;
    throw Error(error.kind(), "", std::string(error.what()) + "; " + advice, error.system_error());
  }
  std::ranges::copy(source.quantization.warnings, std::back_inserter(source.catalog.warnings));
  return source;
}

OpenedCheckpoint OpenedCheckpoint::OfViews(std::vector<LogicalTensor> tensors,
                                           const OpenedCheckpoint& first_source) {
  OpenedCheckpoint source{.options = first_source.options};
  source.catalog.path = first_source.catalog.path;
  source.catalog.settings = first_source.catalog.settings;
  source.catalog.settings_failure = first_source.catalog.settings_failure;
  source.catalog.settings_path = first_source.catalog.settings_path;
  std::unordered_set<const StoredTensor*> seen;
  for (const LogicalTensor& tensor : tensors) {
    if (tensor.role == Role::kCodes) {
      Fail(ErrorKind::kInvalidArgument, source.catalog.path,
           "tensor {} holds codes, which are of no use without their config; open the checkpoint "
           "dequantized, or convert it by its path",
           Quoted(tensor.name));
    }
    for (const StoredPtr& stored : tensor.stored) {
      if (seen.insert(stored.get()).second) source.catalog.tensors.push_back(stored);
    }
  }
  source.composed = std::move(tensors);
  return source;
}

void OpenedCheckpoint::TakeConfigFrom(const io::Location& folder) {
  BorrowConfig(folder, catalog);
  if (!composed) quantization = quant::Recognise(catalog, {options.block_size, false});
}

std::vector<LogicalTensor> OpenedCheckpoint::Dequantized() const {
  if (composed) return *composed;
  std::vector<LogicalTensor> tensors = ListValues(*this, false);
  const auto& refusals = quantization.refusals;
  if (!refusals.empty() && tensors.size() <= refusals.size()) throw Error(refusals.front().error);
  return tensors;
}

std::vector<LogicalTensor> OpenedCheckpoint::AsStored() const {
  const Owners owners = FindOwners(quantization);
  std::vector<LogicalTensor> tensors;
  tensors.reserve(catalog.tensors.size());
  for (const StoredPtr& stored : catalog.tensors) {
    const Owner* const owner = owners.Find(stored.get());
    LogicalTensor& tensor = tensors.emplace_back(owner != nullptr ? StoredPart(stored, *owner)
                                                                  : LogicalTensor::Of(stored));
    if (quantization.problem) tensor.role = RoleUnderUnknownScheme(tensor);
  }
  return tensors;
}

std::vector<LogicalTensor> OpenedCheckpoint::Understood() const {
  if (composed) return *composed;
  return unsupported() ? AsStored() : ListValues(*this, true);
}

std::string OpenedCheckpoint::WhatStaysStored(bool only_damage) const {
  if (unsupported()) return only_damage ? "" : quantization.problem->what();
  std::string first;
  std::vector<std::string> others;
  for (const quant::Refusal& refusal : quantization.refusals) {
    if (only_damage && refusal.error.kind() == ErrorKind::kUnsupported) continue;
    if (first.empty()) {
      first = refusal.error.what();
    } else {
      others.push_back(refusal.name);
    }
  }
  return others.empty() ? first
                        : first + "; nor can these be dequantized: " + QuotedList(others, 3);
}

Value OpenedCheckpoint::DequantizedTree() const {
  Value tree = *catalog.tree;
  // The metadata describes each subclass.
  if (catalog.metadata.empty()) return tree;
  std::unordered_set<std::string_view> names;
  for (const quant::Weight& weight : quantization.weights) names.insert(weight.name);
  for (const quant::Refusal& refusal : quantization.refusals) names.insert(refusal.name);
  formats::torch::Unwrap(tree, [&](const std::string& name) { return names.contains(name); });
  return tree;
}

TensorInfo Describe(const LogicalTensor& tensor) {
  int64_t stored_bytes = 0;
  for (const StoredPtr& stored : tensor.stored) stored_bytes += stored->size_bytes();
  return {tensor.name,   tensor.dtype, tensor.declared_shape(),
          tensor.scheme, stored_bytes, tensor.follows_dtype()};
}

}  // namespace tensorhaul::api
