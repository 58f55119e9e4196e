#include "jobs/source.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/flat_map.h"
#include "formats/formats.h"
#include "formats/hf/reader.h"
#include "io/folder.h"

namespace tensorhaul::jobs {
namespace {

using formats::StoredPtr;
using views::LogicalTensor;
using Role = LogicalTensor::Role;

// For each tensor that is not plain: the weight whose codes it is, or null for a companion.
using Owners = FlatMap<const formats::StoredTensor*, const quant::Weight*>;

Owners FindOwners(const quant::Recognition& quantization) {
  Owners owners(2 * quantization.weights.size());
  for (const quant::Weight& weight : quantization.weights) {
    for (const StoredPtr& stored : weight.stored) {
      owners.Insert(stored.get(), stored == weight.stored.front() ? &weight : nullptr);
    }
  }
  for (const StoredPtr& scale : quantization.activation_scales) owners.Insert(scale.get(), nullptr);
  return owners;
}

LogicalTensor ToLogical(const quant::Weight& weight, DType dtype) {
  LogicalTensor tensor = LogicalTensor::Of(weight.name, dtype, weight.description);
  tensor.scheme = weight.scheme;
  tensor.stored = weight.stored;
  if (!weight.transposed) return tensor;
  const size_t rank = tensor.shape.size();
  return views::Transposed(std::move(tensor), rank - 2, rank - 1);
}

// The tensors stay quantized as their own config says, if they have one.
void BorrowConfig(const std::filesystem::path& from, formats::Catalog& catalog) {
  quant::Config own = quant::Config::Find(catalog);
  formats::AdoptModelFolder(from.filename() == "config.json"
                                ? std::filesystem::absolute(from).parent_path()
                                : formats::hf::ResolveHubCache(from),
                            catalog);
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

// A URL, or a hub's ORG/NAME.
bool LooksRemote(const std::filesystem::path& path) {
  const std::string text = path.string();
  return text.find("://") != std::string::npos ||
         (std::ranges::count(text, '/') == 1 && path.is_relative() && !io::Exists(*path.begin()));
}

formats::Catalog ReadLocal(const std::filesystem::path& path, const SourceOptions& options) {
  try {
    return formats::ReadCheckpoint(path, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound || !LooksRemote(path)) throw;
    throw Error(error.kind(), "",
                std::string(error.what()) + "; if this names a remote model, download it first",
                error.system_error());
  }
}

}  // namespace

Source Source::Open(const std::filesystem::path& path, const SourceOptions& options,
                    bool keep_mxfp4_layout, const std::filesystem::path& config_from) {
  Source source{ReadLocal(path, options), {}, options.verify};
  if (!config_from.empty()) BorrowConfig(config_from, source.catalog);
  source.quantization = quant::Recognise(source.catalog, {options.block_size, keep_mxfp4_layout});
  return source;
}

std::vector<LogicalTensor> Source::Dequantized() const {
  if (quantization.problem) throw Error(*quantization.problem);
  const Owners owners = FindOwners(quantization);
  std::vector<LogicalTensor> tensors;
  tensors.reserve(catalog.tensors.size() - owners.size() + quantization.weights.size());
  for (const StoredPtr& stored : catalog.tensors) {
    const auto* const owner = owners.Find(stored.get());
    if (owner == nullptr) {
      tensors.push_back(LogicalTensor::Of(stored));
    } else if (*owner != nullptr) {
      tensors.push_back(ToLogical(**owner, quantization.config.dtype));
    }
  }
  return tensors;
}

std::vector<LogicalTensor> Source::AsStored() const {
  const Owners owners = FindOwners(quantization);
  std::vector<LogicalTensor> tensors;
  tensors.reserve(catalog.tensors.size());
  for (const StoredPtr& stored : catalog.tensors) {
    LogicalTensor& tensor = tensors.emplace_back(LogicalTensor::Of(stored));
    if (const auto* const owner = owners.Find(stored.get())) {
      tensor.role = *owner != nullptr ? Role::kCodes : Role::kCompanion;
    } else if (quantization.problem) {
      tensor.role = RoleUnderUnknownScheme(tensor);
    }
  }
  return tensors;
}

TensorInfo Describe(const LogicalTensor& tensor) {
  int64_t stored_bytes = 0;
  for (const StoredPtr& stored : tensor.stored) stored_bytes += stored->size_bytes();
  return {tensor.name,   tensor.dtype, tensor.declared_shape(),
          tensor.scheme, stored_bytes, tensor.follows_dtype()};
}

}  // namespace tensorhaul::jobs
